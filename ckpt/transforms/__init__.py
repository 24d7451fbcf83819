"""Lazy changes to a catalog that both the offline jobs and live loading need."""
