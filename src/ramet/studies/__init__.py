"""Arms x seeds, and then their comparison."""
