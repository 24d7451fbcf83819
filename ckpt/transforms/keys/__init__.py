"""Edits of a catalog's keys: select and rename, and the containers that follow them."""
