"""The checksums by which replicas are compared."""

from collections.abc import Mapping, Sequence

import numpy as np

from ckpt.core.arrays import Array, raw_bytes
from ckpt.core.boxes import Box
from ckpt.core.reading.checksums import combine, crc32
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.engine import steps
from ckpt.engine.cutting import in_units
from ckpt.engine.pool import Advance, run_units
from ckpt.engine.receipts import Receipt, in_order
from ckpt.engine.resources import BAND_BYTES, Resources
from ckpt.training.saving.replicas.copies import HeldPiece


def checksums_of(
    pieces: Sequence[HeldPiece], tensors: Mapping[str, LazyTensor], values: Mapping[str, bytes], resources: Resources
) -> dict[HeldPiece, int]:
    """Returns the CRC of each piece. Large ones are cut into bands, so that all workers have their share."""
    parts: dict[HeldPiece, list[tuple[int, int]]] = {}
    owners = []
    bands = []
    for piece in pieces:
        if piece.box is None:
            parts[piece] = [(crc32(values[piece.key]), len(values[piece.key]))]
            continue
        parts[piece] = []
        tensor = tensors[piece.key]
        for box in piece.box.blocks(BAND_BYTES // tensor.dtype.itemsize):
            owners.append(piece)
            bands.append(steps.Step([steps.StepPiece(piece.key, tensor, box)]))

    groups = in_units(bands, resources.live_unit_bytes(sum(band.nbytes for band in bands)))
    receipts = run_units({index: _ChecksumUnit(group) for index, group in enumerate(groups)}, resources)
    crcs = [crc for receipt in in_order([receipts]) for crc in receipt.crcs]
    for piece, band, crc in zip(owners, bands, crcs, strict=True):
        parts[piece].append((crc, band.nbytes))
    return {piece: combine(own) for piece, own in parts.items()}


class _ChecksumUnit(steps.Sink):
    """Takes the CRC of each of its bands."""

    memory = 0

    def __init__(self, bands: list[steps.Step]) -> None:
        self.nbytes = sum(band.nbytes for band in bands)
        self._bands = bands
        self._crcs = {band.pieces[0]: 0 for band in bands}

    def run(self, context: Context, advance: Advance) -> Receipt:
        steps.stream(self._bands, context, self, advance)
        return Receipt(list(self._crcs.values()))

    def deliver(self, piece: steps.StepPiece, box: Box, values: Array) -> None:
        self._crcs[piece] = crc32(raw_bytes(np.ascontiguousarray(values)).data, self._crcs[piece])
