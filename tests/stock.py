"""Writes and reads checkpoints with torch's own classes, so that tests do not judge our code by our code."""

import io
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.filesystem import _StorageInfo

FIXTURES = Path(__file__).parent / "fixtures"


@dataclass
class Cut:
    """A tensor in chunks: (offsets, sizes, rank)."""

    tensor: torch.Tensor
    chunks: list


def rand(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def cut(tensor, dim, sizes, ranks=None):
    chunks, offset = [], 0
    for size, rank in zip(sizes, ranks or range(len(sizes))):
        offsets, shape = [0] * tensor.dim(), list(tensor.shape)
        offsets[dim], shape[dim] = offset, size
        chunks.append((tuple(offsets), tuple(shape), rank))
        offset += size
    return Cut(tensor, chunks)


def write_dcp(folder, state):
    """What `dcp.save` would write, without the ranks."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    flat, paths = flatten_state_dict(state)
    entries, storage, files = {}, {}, {}

    def store(index, value, rank):
        name, item = f"__{rank}_0.distcp", io.BytesIO()
        torch.save(value, item)
        file = files.setdefault(name, io.BytesIO())
        storage[index] = _StorageInfo(name, file.tell(), file.write(item.getvalue()))

    for key, value in flat.items():
        if isinstance(value, torch.Tensor):
            value = Cut(value, [((0,) * value.dim(), value.shape, 0)])
        if not isinstance(value, Cut):
            entries[key] = md.BytesStorageMetadata()
            store(md.MetadataIndex(key), value, 0)
            continue
        chunks = [md.ChunkStorageMetadata(torch.Size(o), torch.Size(s)) for o, s, _ in value.chunks]
        entries[key] = md.TensorStorageMetadata(md.TensorProperties(value.tensor.dtype), value.tensor.shape, chunks)
        for offsets, sizes, rank in value.chunks:
            part = value.tensor[tuple(slice(o, o + n) for o, n in zip(offsets, sizes))]
            store(md.MetadataIndex(key, offsets), part.clone(), rank)
    for name, file in files.items():
        (folder / name).write_bytes(file.getvalue())
    (folder / ".metadata").write_bytes(pickle.dumps(md.Metadata(entries, paths, storage)))
    return folder


def fixture_copy(fixture, folder):
    """The checkpoint without its `expected.safetensors`, and those values."""
    shutil.copytree(fixture, folder, ignore=shutil.ignore_patterns("expected.safetensors"))
    return folder / "ckpt" if (folder / "ckpt").exists() else folder, load_file(fixture / "expected.safetensors")


def read_metadata(folder):
    return dcp.FileSystemReader(folder).read_metadata()


def edit_metadata(folder, edit):
    metadata = read_metadata(folder)
    edit(metadata)
    (Path(folder) / ".metadata").write_bytes(pickle.dumps(metadata))


def read_dcp(folder):
    """Every key, through `dcp.load`. Tensors start as ones, since stock leaves holes unfilled."""
    state = {
        key: torch.ones(entry.size, dtype=entry.properties.dtype) if hasattr(entry, "size") else None
        for key, entry in read_metadata(folder).state_dict_metadata.items()
    }
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def chunks_of(folder, key):
    """(offsets, sizes, rank of the file), sorted."""
    metadata = read_metadata(folder)
    files = {(index.fqn, index.offset): info.relative_path for index, info in metadata.storage_data.items()}
    return sorted(
        (tuple(c.offsets), tuple(c.sizes), int(files[key, c.offsets].split("_")[2]))
        for c in metadata.state_dict_metadata[key].chunks
    )


def bits(value):
    """Dtype, shape and bytes, of a torch tensor or anything that numpy takes."""
    if isinstance(value, torch.Tensor):
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
        data = flat.view(torch.uint8).numpy().tobytes() if value.numel() else b""
        return str(value.dtype).removeprefix("torch."), tuple(value.shape), data
    array = np.asarray(value)
    return array.dtype.name, array.shape, array.tobytes()


def assert_same(got, want):
    assert sorted(got) == sorted(want)
    for key, value in want.items():
        if isinstance(value, (torch.Tensor, Cut)):
            assert bits(got[key]) == bits(getattr(value, "tensor", value)), key
        else:
            assert got[key] == value, key


def flat(state):
    return flatten_state_dict(state)[0]


def snapshot(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in Path(folder).rglob("*") if f.is_file()}


def flip(file, needle):
    """Flips one bit inside the first occurrence of these bytes."""
    data = bytearray(Path(file).read_bytes())
    data[data.index(needle) + len(needle) // 2] ^= 1
    Path(file).write_bytes(data)


WEIGHT, MOMENTUM = "model.ebc.embedding_bags.t.weight", "optim.state.ebc.embedding_bags.t.weight.t.momentum1"


def one_table(weight, momentum=None, **more):
    state = {"model": {"ebc.embedding_bags.t.weight": weight}, **more}
    if momentum is not None:
        state["optim"] = {"state": {"ebc.embedding_bags.t.weight": {"t.momentum1": momentum}}}
    return state
