"""Side files that a job makes anew."""

import torch
import torch.distributed.checkpoint as dcp

import ckpt
from ckpt.checkpoint.opened import Checkpoint
from ckpt.commit.job import JobOptions
from ckpt.formats.side_files import with_content
from ckpt.storage.location import locate
from converters.formats import OutputTarget
from converters.writing import write


def test_a_rewritten_side_file_takes_the_place_of_its_copy(tmp_path):
    dcp.save({"bias": torch.ones(3)}, checkpoint_id=tmp_path / "step", no_dist=True)
    (tmp_path / "step" / "plan").write_text("old")
    (tmp_path / "step" / "notes").write_text("kept")
    source = Checkpoint(locate(tmp_path / "step"))
    out = tmp_path / "out"
    result = write(
        source,
        source.catalog,
        OutputTarget(locate(out)),
        JobOptions(),
        notes=[],
        parts={},
        layout="sharded",
        origins={},
        settings=None,
        rewritten=[with_content("plan", b"rewritten"), with_content("added/empty", b"")],
    )
    assert [(out / name).read_text() for name in ("plan", "added/empty", "notes")] == ["rewritten", "", "kept"]
    assert [note.key for note in result.notes] == ["notes"]
    assert ckpt.verify(out).ok
