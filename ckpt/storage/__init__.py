"""Bytes, wherever they are kept. Nothing above this layer touches a file system."""
