"""The least that stock DCP does to say what a checkpoint holds: `python -m benchmarks.metadata PATH`."""

import sys

from torch.distributed.checkpoint import FileSystemReader

if __name__ == "__main__":
    print(len(FileSystemReader(sys.argv[1]).read_metadata().state_dict_metadata))
