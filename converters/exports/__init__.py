"""`export`: one table as Parquet or `.npy`."""
