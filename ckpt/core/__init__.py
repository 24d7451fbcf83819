"""Boxes, dtypes, catalogs, topologies and errors: the words that every other layer uses."""
