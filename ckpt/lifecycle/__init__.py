"""Opening, writing and committing whole checkpoints."""
