"""Time and memory for each operator. `records` is light; each other module reads one library's profiler."""
