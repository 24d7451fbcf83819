"""`torch.distributed.checkpoint`, read and written without torch."""
