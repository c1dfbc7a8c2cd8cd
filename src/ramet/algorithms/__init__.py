"""Advantages and losses, as pure functions on tensors. `learner/build.py` picks them by name."""
