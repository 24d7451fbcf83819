"""Restores optimizers and their schedulers."""
