"""How one worker reads stored bytes: its open files, buffers, checksums and counts."""
