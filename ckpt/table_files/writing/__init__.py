"""The files that hold one table for other systems: .npy and Parquet."""
