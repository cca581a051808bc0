"""What a run writes: checkpoints, logs, the model and its card."""
