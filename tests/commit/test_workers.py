"""Under torchrun, a worker other than the first plans and decodes only its own part of a job."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch.distributed as dist

import ckpt
import converters
from ckpt.engine import cutting
from ckpt.formats.dcp import output
from ckpt.formats.dcp.packer import DcpPacker
from samples.local_ranks import run_ranks
from tests import stock
from tests.stock import MOMENTUM, WEIGHT, cut, one_table, rand
from tests.training.loading.test_metadata import decoding

pytestmark = pytest.mark.slow
SHARDS = 16
JOBS = {
    "rows": lambda *paths, **options: converters.reshard(*paths, ckpt.Topology(SHARDS), **options),
    "columns": lambda *paths, **options: converters.reshard(
        *paths, ckpt.Topology(5), sharding="column_wise:2", **options
    ),
    "quantized": lambda *paths, **options: converters.convert(*paths, to="dcp", quantize=["int8"], **options),
}


@contextmanager
def small_units():
    with mock.patch.object(output, "unit_bytes", lambda *_: 2048), mock.patch.object(cutting, "_SMALL_STEP", 0):
        yield


def run_jobs(source, folder):
    """Returns, by job, this worker's counts of metadata files read, of chunks decoded, and of catalogs packed."""
    counts = {}
    for name, job in JOBS.items():
        packing = mock.patch.object(DcpPacker, "add_catalog", autospec=True, side_effect=DcpPacker.add_catalog)
        with small_units(), decoding() as decoded, packing as packed:
            job(source, folder / name, engine="torchrun")
        counts[name] = (len(decoded.files), len(decoded.boxes), packed.call_count)
    return dist.get_rank(), counts


def test_workers_get_their_units_and_chunks_from_the_first(tmp_path):
    source = tmp_path / "in"
    heights = [64] * SHARDS
    state = one_table(cut(rand(64 * SHARDS, 8), 0, heights), cut(rand(64 * SHARDS), 0, heights), step=3)
    stock.write_dcp(source, state)
    (source / "notes.txt").write_text("a side file")

    counts = dict(run_ranks(4, run_jobs, source, tmp_path / "spread"))
    for name, job in JOBS.items():
        with small_units():
            job(source, tmp_path / "threads" / name)
        spread, threads = (tmp_path / engine / name for engine in ("spread", "threads"))
        stock.assert_same(stock.read_dcp(spread), stock.read_dcp(threads))
        for key in {WEIGHT, MOMENTUM} & stock.read_dcp(threads).keys():
            assert stock.chunks_of(spread, key) == stock.chunks_of(threads, key)
        assert ckpt.verify(spread).ok and (spread / "notes.txt").read_text() == "a side file"
        for worker in (1, 2, 3):
            files, chunks, packed = counts[worker][name]
            assert (files, packed) == (0, 0) and 0 < chunks <= SHARDS  # of twice as many
