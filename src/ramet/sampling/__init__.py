"""Which problem is trained on next. Nothing here imports torch."""
