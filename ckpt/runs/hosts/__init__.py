"""A run whose files lie on the disks of several hosts, each file on a few of them."""
