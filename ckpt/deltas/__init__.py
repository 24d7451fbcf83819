"""Deltas: finding the rows that have changed, storing them, and laying them over a parent."""
