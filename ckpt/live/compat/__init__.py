"""Every use of torch's private attributes."""
