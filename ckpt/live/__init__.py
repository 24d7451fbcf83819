"""Live torch tensors, their devices and plain values. Nothing here needs TorchRec."""
