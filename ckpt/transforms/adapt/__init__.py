"""Fits a saved catalog to another layout: its tables, their id maps and their optimizer state."""
