"""TorchSnapshot, which is read and never written."""
