"""Every use of TorchRec's private attributes, and every difference between its releases."""
