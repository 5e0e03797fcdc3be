"""Images in, predictions out. Nothing here imports torch unless the engine is PyTorch."""
