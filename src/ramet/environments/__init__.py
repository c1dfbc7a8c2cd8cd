"""What answers the model in an episode: environments and tools."""
