"""Runs a model's Python code where it can reach no network, files, variables or processes."""
