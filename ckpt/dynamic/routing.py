"""Which rank a key of a dynamic table belongs to."""

import numpy as np

from ckpt.core.arrays import Array

ROUNDROBIN = "roundrobin"
HASH_ROUNDROBIN = "hash_roundrobin"
CONTINUOUS = "continuous"

_SHIFT = np.uint64(33)
_MULTIPLIERS = (np.uint64(0xFF51AFD7ED558CCD), np.uint64(0xC4CEB9FE1A85EC53))


def why_keys_are_not_ids(dist_type: str) -> str:
    """Returns why the keys of a dump with this routing cannot be routed anew, or an empty string if they can."""
    if dist_type in (ROUNDROBIN, HASH_ROUNDROBIN):
        return ""
    if dist_type == CONTINUOUS:
        return f"under {CONTINUOUS!r} routing a stored key is local to its rank, and two ids can share it"
    return f"its routing {dist_type!r} is neither {ROUNDROBIN!r} nor {HASH_ROUNDROBIN!r}"


def owners(keys: Array, dist_type: str, world_size: int) -> Array:
    """Returns the rank at which lookups search for each key. The library's kernel takes ids as unsigned."""
    unsigned = keys.view(np.uint64)
    if dist_type == HASH_ROUNDROBIN:
        unsigned = mix(unsigned)
    return _remainders(unsigned, world_size).view(np.int64)


def keepers(keys: Array, world_size: int) -> Array:
    """Returns the rank that keeps each key when the library loads a dump: its signed remainder, under any routing."""
    return _remainders(keys, world_size)


def mix(values: Array) -> Array:
    """Returns MurmurHash3's 64-bit finalizer of unsigned values. No two have the same."""
    mixed: Array = values ^ (values >> _SHIFT)
    for multiplier in _MULTIPLIERS:
        mixed *= multiplier
        mixed ^= mixed >> _SHIFT
    return mixed


def _remainders(values: Array, divisor: int) -> Array:
    """numpy has a vectorized division by one number, but no such remainder."""
    scalar = values.dtype.type(divisor)
    multiples: Array = values // scalar
    multiples *= scalar
    return np.subtract(values, multiples, out=multiples)
