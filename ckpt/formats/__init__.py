"""Checkpoint formats, read and laid out without torch."""
