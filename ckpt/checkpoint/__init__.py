"""What lies at a path: its format, its status, its files, its parents, and its trainer's layout."""
