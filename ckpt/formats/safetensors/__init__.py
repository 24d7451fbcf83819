"""safetensors: one file, shards behind an index, and the files that DCP writes for each rank."""
