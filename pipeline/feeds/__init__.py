"""Feeds (data loaders) turn a Dataset and a Preprocess into batches."""
