"""TensorRT: finding the library, building an engine, and running it."""
