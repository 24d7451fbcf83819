"""Replicas read each byte once between them, where that is faster."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt.core.reading import checksums
from ckpt.training.loading import sharing
from tests import jobs, stock
from tests.jobs import Spec
from tests.pretend_gpu import PretendGpu

pytestmark = pytest.mark.slow
SPEC = Spec(4, group=2, sharding={"cw": (8, 24)})
WHOLE_REPLICAS = Spec(4, group=1, sharding={"twrw": "row_wise"})


def load_and_count(spec, path, *, on_gpu=False):
    """Returns the values that a load gives, and the bytes of tensors that all ranks have read for it."""
    model, optimizer = jobs.build(spec, seed=3)
    gpu = PretendGpu()
    gpu.adopt([model, optimizer] if on_gpu else [])
    with gpu if on_gpu else nullcontext(), mock.patch.object(checksums, "crc32", wraps=checksums.crc32) as spy:
        ckpt.load(path, {"model": model, "optim": optimizer})
    total = torch.tensor(sum(call.args[0].nbytes for call in spy.call_args_list), device=jobs.rank_device())
    dist.all_reduce(total)
    return jobs.truth(model, optimizer), int(total)


def share(spec, folder, bucket, environment):
    os.environ.update(environment)
    model, optimizer = jobs.build(spec)
    jobs.train(model, optimizer, range(2))
    want = jobs.truth(model, optimizer)
    for path in (folder, bucket):
        ckpt.save(path, {"model": model, "optim": optimizer})
    stored = ckpt.inspect(folder).bytes

    sharing._MESSAGE_BYTES = 4096  # so that tables go in several messages
    got, from_bucket = load_and_count(spec, bucket)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert 0.99 * stored < from_bucket < 1.01 * stored
    _, from_disk = load_and_count(spec, folder)
    assert from_disk > 1.5 * stored  # two replicas are too few there

    # Four replicas on two pretend hosts, with other column blocks, and through the path for GPUs.
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    got, from_disk = load_and_count(WHOLE_REPLICAS, folder, on_gpu=not torch.cuda.is_available())
    jobs.assert_follows(got, want)
    assert from_disk < 1.05 * stored

    os.environ["LOCAL_WORLD_SIZE"] = "2"
    patch = mock.patch("ckpt.live.tensors.LiveTensor.read", side_effect=MemoryError("no room"))
    if dist.get_rank() == 1:
        patch.start()
    with pytest.raises(Exception, match="no room"):
        load_and_count(spec, bucket)
    mock.patch.stopall()

    if dist.get_rank() == 0:
        item = max(stock.read_metadata(folder).storage_data.values(), key=lambda item: item.length)
        data = bytearray((folder / item.relative_path).read_bytes())
        data[item.offset + item.length // 2] ^= 1
        (folder / item.relative_path).write_bytes(data)
    dist.barrier()
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    with pytest.raises(ckpt.CheckpointError, match="is corrupt"):
        load_and_count(WHOLE_REPLICAS, folder)


def test_replicas_read_each_byte_once(tmp_path, s3, s3_server):
    SPEC.run(share, tmp_path / "a", s3, s3_server)
