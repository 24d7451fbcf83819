"""The kinds of table. A kind knows how ids find their rows, and so how a table may move."""
