"""Faults in a data set that can be found with no trained model: duplicates, and wrong labels."""
