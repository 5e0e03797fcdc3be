"""What every engine on an NVIDIA GPU shares: streams, memory and readings. None of it needs torch."""
