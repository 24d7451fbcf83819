"""The id maps of managed-collision tables: reading them, and routing their ids to other shards."""
