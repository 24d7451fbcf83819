"""What the commands in `cli.py` share: their options, and how they print and end."""
