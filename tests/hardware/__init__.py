"""What `make gpu` runs: jobs on real GPUs, which also run on CPU ranks. Only test_matrix.py needs pytest."""
