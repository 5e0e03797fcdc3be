"""Runs on several processes. `dist_info` imports no torch, and `process_group` does."""
