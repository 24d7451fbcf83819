"""Streams a catalog into files or live tensors, in independent units and under a memory budget."""
