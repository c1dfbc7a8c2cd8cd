"""Problems, prompts and graders. Nothing here imports torch."""
