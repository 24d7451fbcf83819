"""`python -m benchmarks.dumps FOLDER KEYS DIM` writes a dump of one dynamic table on 8 ranks."""

import json
import sys
from pathlib import Path

import numpy as np

from ckpt.dynamic.routing import owners

WORLD_SIZE = 8
DIST_TYPE = "roundrobin"  # the only one under which the library's loader keeps every key


def main(folder: Path, count: int, dim: int) -> None:
    module = folder / "dynamicemb" / "model.ebc"
    module.mkdir(parents=True)
    meta = {"opt_type": "exact_row_wise_adagrad", "dist_type": DIST_TYPE}
    (module / "t_opt_args.json").write_text(json.dumps(meta))
    rng = np.random.default_rng(0)
    all_keys = rng.integers(1 << 63, size=count)
    ranks = owners(all_keys, DIST_TYPE, WORLD_SIZE)
    for rank in range(WORLD_SIZE):
        keys = all_keys[ranks == rank]
        arrays = {
            "keys": keys,
            "values": rng.random((len(keys), dim), np.float32),
            "scores": rng.integers(1 << 40, size=len(keys)),
            "opt_values": rng.random(len(keys), np.float32),
        }
        for name, array in arrays.items():
            array.tofile(module / f"t_emb_{name}.rank_{rank}.world_size_{WORLD_SIZE}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
