"""`convert --set` on a HashZch table, whose identities must be the raw ids that `export` would give."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import ckpt
import converters
from tests.stock import rand, read_dcp, write_dcp
from tests.transforms.test_collisions import MAP, WEIGHT

IDENTITIES = torch.tensor([[-1], [70], [-1], [3]])


def set_id_70(folder, identities):
    write_dcp(folder / "in", {f"{MAP}_hash_zch_identities": identities, WEIGHT: rand(4, 4)})
    pq.write_table(pa.table({"id": [70], "embedding": [[1.0] * 4]}), folder / "rows.parquet")
    converters.convert(folder / "in", folder / "out", to="dcp", set={"*": folder / "rows.parquet"})
    return read_dcp(folder / "out")[WEIGHT]


def test_an_id_gets_the_row_of_its_slot(tmp_path):
    expected = rand(4, 4)
    expected[1] = 1
    assert torch.equal(set_id_70(tmp_path, IDENTITIES), expected)


@pytest.mark.parametrize("identities", [IDENTITIES.int(), IDENTITIES.repeat(1, 2)])
def test_identities_that_are_no_raw_ids_are_refused(tmp_path, identities):
    with pytest.raises(ckpt.CheckpointError, match="not raw ids"):
        set_id_70(tmp_path, identities)
