"""Accuracy, time and memory, measured in the same way for every engine."""
