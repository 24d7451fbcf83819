"""Looks at stored checkpoints as they are: open, inspect, verify, diff and stats."""
