"""Every use of TorchRec's private attributes, and every difference between its releases from 1.3 to 1.9."""
