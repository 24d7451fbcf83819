"""What keys mean: embedding tables, their optimizer state, and sharding plans."""
