"""The files from which `convert` takes a table's rows: `.npy` and Parquet."""
