"""What a save does to store only the rows that differ from its parent."""
