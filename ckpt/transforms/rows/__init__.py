"""Edits of a table's rows: resize, remap, set and quantize."""
