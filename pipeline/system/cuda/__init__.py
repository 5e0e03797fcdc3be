"""CUDA streams, memory and NVML readings, shared by every engine. None of it needs torch."""
