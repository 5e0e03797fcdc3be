"""Stores a user's own model as a graph of operators, so that a bundle needs none of its code."""
