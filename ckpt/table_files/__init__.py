"""The files that hold one table for other systems: Parquet and `.npy`, in and out."""
