"""The Python API: each stage as a function, and `Classifier`."""
