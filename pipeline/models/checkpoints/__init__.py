"""Reads checkpoints that other programs wrote."""
