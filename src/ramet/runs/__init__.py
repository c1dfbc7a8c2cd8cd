"""What a run stores: its folder, its checkpoints and its provenance."""
