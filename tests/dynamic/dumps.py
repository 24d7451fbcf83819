"""Writes, reads and loads dumps as dynamicemb's source does, one key at a time and with none of our code."""

import json
import re
from pathlib import Path

import numpy as np

MASK = 2**64 - 1
ADAM = {"opt_type": "adam", "lr": 0.01, "iters": 7, "evict_strategy": "EvictStrategy.KLru", "dist_type": "roundrobin"}
HASHED = {**ADAM, "dist_type": "hash_roundrobin"}
KEY_ARRAYS = {"emb": "emb_keys", "counter": "counter_keys"}


def murmur(key):
    value = key & MASK
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        value = ((value ^ value >> 33) * multiplier) & MASK
    return value ^ value >> 33


def rank_of(key, meta, world_size):
    return (murmur(key) if meta.get("dist_type") == "hash_roundrobin" else key & MASK) % world_size


def arrays(count=200, dim=3, seed=0, low=0, scores=1, optimizer=6, counters=30):
    rng = np.random.default_rng(seed)
    table = {
        "emb_keys": rng.integers(low, 2**63, count),
        "emb_values": rng.random((count, dim), np.float32),
    }
    if scores is not None:
        table["emb_scores"] = rng.integers(0, 2**40, (count, scores))
    if optimizer is not None:
        table["emb_opt_values"] = rng.random((count, optimizer), np.float32)
    if counters is not None:
        table["counter_keys"] = rng.integers(low, 2**63, counters)
        table["counter_frequencies"] = rng.integers(1, 9, counters)
    return table


def write_dump(folder, table, world_size, meta=ADAM, name="t", seed=0):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}_opt_args.json").write_text(json.dumps(meta))
    for family, key_array in KEY_ARRAYS.items():
        if key_array in table:
            ranks = np.array([rank_of(key, meta, world_size) for key in table[key_array].tolist()])
            order = np.random.default_rng(seed).permutation(len(ranks))
            for array in filter(lambda array: array.startswith(family), table):
                for rank in range(world_size):
                    file = folder / f"{name}_{array}.rank_{rank}.world_size_{world_size}"
                    file.write_bytes(table[array][order[ranks[order] == rank]].tobytes())
    return folder


def read_dump(folder, name="t"):
    """Returns the world size, the meta record, and for each array each key's rank and bytes."""
    folder = Path(folder)
    pattern = rf"{name}_((emb|counter)_(?:keys|values|scores|opt_values|frequencies))\.rank_(\d+)\.world_size_(\d+)"
    matches = [match for file in folder.iterdir() if (match := re.fullmatch(pattern, file.name))]
    (world_size,) = {int(match[4]) for match in matches}
    content = {}
    for match in matches:
        keys = np.fromfile(folder / match[0].replace(match[1], KEY_ARRAYS[match[2]]), np.int64).tolist()
        data = (folder / match[0]).read_bytes()
        size = len(data) // max(1, len(keys))
        assert len(data) == size * len(keys)
        rows = content.setdefault(match[1], {})
        for index, key in enumerate(keys):
            assert key not in rows
            rows[key] = (int(match[3]), data[index * size : (index + 1) * size])
    assert len(matches) == len(content) * world_size
    return world_size, json.loads((folder / f"{name}_opt_args.json").read_text()), content


def assert_holds(folder, table, world_size, meta=ADAM, name="t"):
    want = {}
    for array, values in table.items():
        keys = table[KEY_ARRAYS[array.partition("_")[0]]].tolist()
        want[array] = {key: (rank_of(key, meta, world_size), row.tobytes()) for key, row in zip(keys, values)}
    assert read_dump(folder, name) == (world_size, meta, want)


def lost_by_the_loader(folder):
    """A rank reads its own files, and keeps the keys whose signed remainder is its number."""
    world_size, _, content = read_dump(folder)
    places = [*content["emb_keys"].items(), *content.get("counter_keys", {}).items()]
    return sum(key % world_size != rank for key, (rank, _) in places)
