"""Read-only questions about checkpoints, and their answers as text."""
