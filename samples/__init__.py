"""Runnable examples. Start them from the repository's root, as `python -m samples.<name>`."""
