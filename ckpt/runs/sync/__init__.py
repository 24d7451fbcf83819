"""Copies checkpoints and runs to another store."""
