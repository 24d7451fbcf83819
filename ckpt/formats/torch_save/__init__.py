"""`torch.save`: one file, one file for each rank, and the plain values that DCP stores in this form."""
