"""Lazy and stored tensors, and the catalog that holds them by key."""
