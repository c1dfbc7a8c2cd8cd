"""From a run to a model in use: exporting it, and talking to it."""
