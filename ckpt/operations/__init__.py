"""What is done with stored checkpoints as they are: open, inspect, verify, diff, sync, list and prune."""
