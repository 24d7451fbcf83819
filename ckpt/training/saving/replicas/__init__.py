"""What a save does with values that several ranks hold: it finds, compares and averages their copies."""
