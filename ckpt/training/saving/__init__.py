"""From a captured state to a committed checkpoint."""
