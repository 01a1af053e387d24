"""Reading the original's checkpoints."""
