"""What a model's outputs mean: their loss, decision, confidence and metrics. One file for each task."""
