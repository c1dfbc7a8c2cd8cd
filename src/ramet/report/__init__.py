"""What a run measures, stores and shows."""
