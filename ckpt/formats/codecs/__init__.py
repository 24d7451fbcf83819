"""The encodings that formats share: pickle, zip and zstd."""
