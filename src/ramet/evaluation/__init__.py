"""Evaluation: of a model on held-out problems, or of responses saved in a file."""
