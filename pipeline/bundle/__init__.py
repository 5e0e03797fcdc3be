"""The bundle: the folder that every stage reads and writes."""
