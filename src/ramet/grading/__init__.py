"""From responses to rewards. Nothing here imports torch."""
