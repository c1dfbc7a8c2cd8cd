"""`ramet modal`: the same commands, on Modal's GPUs."""
