"""`CheckpointManager`, with its schedule of saves and its mirror."""
