"""Chooses the new sharding of each table, within the memory of a device."""
