"""Runs on several processes. Only `process_group` imports torch."""
