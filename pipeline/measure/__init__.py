"""Accuracy, time and memory: measured here for every engine alike."""
