"""A run's history: its current line, going back, and the steps that are abandoned or mended."""
