"""The update step and its checkpoints."""
