"""Formats in which each rank writes for itself store replicated entries many times. This finds where they differ."""

from collections.abc import Sequence
from dataclasses import replace

from ckpt.core.arrays import is_float, raw_bytes
from ckpt.core.errors import CheckpointError, some
from ckpt.core.notes import Note
from ckpt.core.reading.checksums import crc32
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Entry, Value
from ckpt.core.tensors.records import RANK_COPIES, RankRecord, rank_copy_key
from ckpt.core.tensors.stored import Chunk, StoredTensor
from ckpt.formats.source import Source
from ckpt.tables.classify import is_weight_name

_MESSAGE = "it differs between ranks"


def divergence(source: Source, keys: list[str]) -> list[Note]:
    """Returns a note for each of the keys that several ranks have stored with different values."""
    notes = []
    with Context() as context:
        for key in keys:
            entry = source.catalog.entries[key]
            if isinstance(entry, StoredTensor):
                agree = all(_same_chunks(entry, first, other, context) for first, other in entry.replicas)
            else:
                agree = _same_values(source.value_replicas.get(key, []), context)
            if not agree:
                notes.append(Note("diverged", key, _MESSAGE))
    return notes


def replicated_keys(source: Source) -> list[str]:
    """Returns the keys of which several ranks have stored a copy."""
    keys = [key for key, copies in source.value_replicas.items() if len(copies) > 1]
    for key, entry in source.catalog.entries.items():
        if isinstance(entry, StoredTensor) and entry.replicas:
            keys.append(key)
    return keys


def with_rank_copies(source: Source, keys: Sequence[str]) -> tuple[Source, dict[str, RankRecord]]:
    """Gives the ranks' different values of these keys entries of their own, as `ckpt.save` does.

    A key stays as it is, and gets no record, unless each of its copies is whole and belongs to one rank.
    """
    entries = dict(source.catalog.entries)
    paths = dict(source.catalog.paths)
    records = {}
    with Context() as context:
        for key in keys:
            copies = _copies_by_rank(source, key)
            if not copies:
                continue
            by_content: dict[object, list[int]] = {}
            for rank, copy in sorted(copies.items()):
                by_content.setdefault(_content(copy, context), []).append(rank)
            first, *others = (tuple(ranks) for ranks in by_content.values())
            entries[key] = copies[first[0]]
            for group in others:
                entries[rank_copy_key(key, group)] = copies[group[0]]
                paths[rank_copy_key(key, group)] = (RANK_COPIES, f"rank_{group[0]}", *paths[key])
            records[key] = RankRecord(source.world_size, (first, *others))
    values = {key: copies for key, copies in source.value_replicas.items() if key not in records}
    catalog = replace(source.catalog, entries=entries, paths=paths)
    return replace(source, catalog=catalog, value_replicas=values), records


def is_learned(key: str, entry: Entry) -> bool:
    """Whether an entry is named as a parameter is, or is a matrix of floats.

    One rank's copy of anything else, such as a running statistic, a loss or a seed, is still of use.
    """
    if isinstance(entry, Value):
        return False
    return is_weight_name(key) or (is_float(entry.dtype) and len(entry.shape) > 1)


def no_single_value(where: object, keys: Sequence[str]) -> CheckpointError:
    """Returns the refusal of a job that would take one rank's values for those of all."""
    return CheckpointError(
        f"The ranks that saved {where} hold different values of {some(keys)}, as under tensor parallelism or in 2D "
        "without sync(), and all but one rank's would be lost. Load it on the ranks that saved it and join the values "
        "there, or leave these keys out with `ckpt convert --exclude`."
    )


def _copies_by_rank(source: Source, key: str) -> dict[int, Entry]:
    entry = source.catalog.entries[key]
    if not isinstance(entry, StoredTensor):
        values = source.value_replicas[key]
        return dict(enumerate(values)) if len(values) == source.world_size else {}
    chunks: dict[int, list[Chunk]] = {}
    for chunk in (*entry.chunks, *(replica for _, replica in entry.replicas)):
        chunks.setdefault(chunk.rank, []).append(chunk)
    boxes = [chunk.box for chunk in entry.chunks]
    if any(sorted(chunk.box for chunk in own) != boxes for own in chunks.values()):
        return {}
    return {rank: StoredTensor(key, entry.dtype, entry.shape, own) for rank, own in chunks.items()}


def _content(copy: Entry, context: Context) -> object:
    if isinstance(copy, StoredTensor):
        return tuple(_crc(copy, chunk, context) for chunk in copy.chunks)
    assert isinstance(copy, Value)
    return copy.encoded().numpy(context).tobytes()


def _same_values(copies: list[Value], context: Context) -> bool:
    if len(copies) < 2:
        return True
    return len({copy.encoded().numpy(context).tobytes() for copy in copies}) == 1


def _same_chunks(tensor: StoredTensor, first: Chunk, other: Chunk, context: Context) -> bool:
    first_payload, *first_layout = first.elements(tensor, context.reader)
    other_payload, *other_layout = other.elements(tensor, context.reader)
    if first_payload.crc is not None and first_payload.crc == other_payload.crc and first_layout == other_layout:
        return True  # without reading either
    return _crc(tensor, first, context) == _crc(tensor, other, context)


def _crc(tensor: StoredTensor, chunk: Chunk, context: Context) -> int:
    crc = 0
    for box in chunk.box.blocks(context.block_bytes // tensor.dtype.itemsize):
        with context.buffers.borrow(box.sizes, tensor.dtype) as values:
            tensor.read_chunk(chunk, box, values, context)
            crc = crc32(raw_bytes(values).data, crc)
    return crc
