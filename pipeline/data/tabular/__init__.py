"""Parsing of the CSV, text and JSON files that hold labels."""
