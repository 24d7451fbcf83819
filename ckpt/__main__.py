"""The entry point of `ckpt` and `python -m ckpt`."""

import gc
import os
import sys


def main() -> None:
    """Runs the command line, with this package's own `cli` and `converters`."""
    # Training repositories often have a `cli.py` or `converters/` of their own, and the current folder comes first.
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    search_path = list(sys.path)
    sys.path.insert(0, home)
    # numpy's BLAS would start a thread for each core, and nothing here multiplies matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # what the imports make lives to the end, so walking it would only slow the start and the exit
    try:
        for name in ("cli", "converters"):
            sys.modules.pop(name, None)
            __import__(name)
    finally:
        sys.path[:] = search_path
        gc.freeze()
        gc.enable()
    sys.modules["cli"].main(prog_name="ckpt")


if __name__ == "__main__":
    main()
