"""A run's steps one by one: their names, their records, and whether each is good."""
