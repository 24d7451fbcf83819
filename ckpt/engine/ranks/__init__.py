"""The processes that work on one job, and how they talk."""
