"""From a user's files, folders and Hub names to problems, and back. Nothing here imports torch."""
