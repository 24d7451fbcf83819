"""From a checkpoint back into a captured state."""
