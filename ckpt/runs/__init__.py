"""A run's steps: finding, listing, keeping, removing and copying them."""
