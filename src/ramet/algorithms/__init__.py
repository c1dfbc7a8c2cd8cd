"""Advantages and losses: tensor mathematics, with no models and no I/O."""
