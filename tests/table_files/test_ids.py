"""Vectors from Parquet land on the rows of their ids, or the file is refused with its candidates."""

import base64

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpt
import converters

KEY = "ebc.embedding_bags.t_items.weight"
ROWS = list(range(6))
IDS = [3, 0, 5, 1, 4, 2]
OTHER = [1, 2, 0, 5, 3, 4]
WORDS = list("fbcade")


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({KEY: torch.full((6, 4), -1.0)}, "in.safetensors")


def frame(ids=IDS, index=None, **columns):
    """Every vector is filled with its id."""
    return pd.DataFrame({**columns, "embedding": [np.full(4, number, np.float32) for number in ids]}, index=index)


def imported(path="rows.parquet", **options):
    converters.convert("in.safetensors", "out.safetensors", set={"t_items": path}, overwrite=True, **options)
    return load_file("out.safetensors")[KEY][:, 0].tolist()


CLEAR = {
    "id beside others": frame(id=IDS, category_id=OTHER),
    "the table's name": frame(itemId=IDS, clicks=OTHER, title=WORDS),
    "the table's name beside old row numbers": frame(index=OTHER, item=IDS),
    "another name, in order": frame(ROWS, product_id=ROWS, price=[0.5] * 6),
    "a named index": frame(index=pd.Index(IDS, name="product"), title=WORDS),
    "a named range": frame(ROWS[::-1], index=pd.RangeIndex(5, -1, -1, name="item_id"), clicks=OTHER),
    "an index alone": frame(index=IDS),
    "no ids": frame(ROWS, word=WORDS),
}
AMBIGUOUS = {  # the frame, the candidates, and the right one
    "a named range": (frame(ROWS, pd.RangeIndex(6, name="item_id"), category_id=IDS), "'item_id', 'cat", "item_id"),
    "an index": (frame(index=IDS, category_id=OTHER), "'category_id', '@index'", "@index"),
    "two levels": (frame(a=OTHER, b=IDS).set_index(["a", "b"]), "'a', 'b'", "b"),
    "a sorted frame": (frame(ROWS, index=IDS, word=WORDS), "'@index'", "@order"),
    "an attribute": (frame(ROWS, category_id=IDS), "'category_id'", "@order"),
    "a plain name": (frame(sku=IDS, category_id=OTHER), "'category_id', 'sku'", "sku"),
    "row numbers": (frame(item_id=IDS, row_nr=ROWS), "'item_id', 'row_nr'", "t_items=item_id"),
    "text": (frame(ROWS, sku=[f"item-{number}" for number in IDS]), "'sku'", "@order"),
    "whole floats": (frame(ROWS, sku=np.array(IDS, float)), "'sku'", "@order"),
}


@pytest.mark.parametrize("name", CLEAR)
def test_the_only_reading_is_taken(name):
    CLEAR[name].to_parquet("rows.parquet")
    assert imported() == ROWS


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_the_user_names_one_of_several_readings(name):
    rows, candidates, right = AMBIGUOUS[name]
    rows.to_parquet("rows.parquet")
    with pytest.raises(ckpt.CheckpointError, match=f"ambiguous: the ids could be in {candidates}.*--id-column"):
        imported(dry_run=True)
    assert imported(id_column=right) == ROWS


def test_text_in_the_index_is_not_passed_over():
    frame(index=list(map(str, IDS))).to_parquet("rows.parquet")
    with pytest.raises(ckpt.CheckpointError, match=r"pandas index .* ids are integers"):
        imported()


def test_ids_in_the_names_of_folders_are_not_passed_over():
    frame(item_id=IDS, row=OTHER).to_parquet("rows.parquet")
    duckdb.sql("copy (from 'rows.parquet') to 'hive' (format parquet, partition_by (item_id))")
    with pytest.raises(ckpt.CheckpointError, match="'row', 'item_id'"):
        imported("hive")


def test_the_option_wins_over_id_and_must_name_something(run):
    frame(id=OTHER, sku=IDS).to_parquet("rows.parquet")
    np.save("rows.npy", np.zeros((6, 4)))
    assert imported(id_column={"t_items": "sku"}) == ROWS
    for file, words in (("rows.parquet", "'id', 'sku', '@order'"), ("rows.npy", "no table that is set from Parquet")):
        result = run("convert", "in.safetensors", "b", "--set", f"t_items={file}", "--id-column", "skew", code=2)
        assert words in result.output


@pytest.mark.parametrize("kind", ["decimal(38, 0)", "decimal(9, 0)"])
def test_decimal_ids_of_duckdb(kind):
    frame(id=IDS).to_parquet("frame.parquet")
    duckdb.sql(f"copy (select id::{kind} as id, embedding from 'frame.parquet') to 'rows.parquet'")
    assert imported() == ROWS


def write_int128(ids):
    """As polars does: 16 little-endian bytes, and an Arrow schema with a width that pyarrow refuses."""
    vectors = pa.array(frame()["embedding"])
    schema = pa.schema({"id": pa.int64(), "embedding": vectors.type}).serialize().to_pybytes()
    before, _, after = schema.rpartition((64).to_bytes(4, "little"))
    column = pa.array([number.to_bytes(16, "little", signed=True) for number in ids], pa.binary(16))
    table = pa.table({"id": column, "embedding": vectors})
    with pq.ParquetWriter("rows.parquet", table.schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(before + (128).to_bytes(4, "little") + after)})


def test_int128_ids_of_polars():
    write_int128(IDS)
    assert imported() == ROWS
    write_int128([*IDS[:5], 2**64 + 2])
    with pytest.raises(ckpt.CheckpointError, match=r"row 5 .* beyond int64"):
        imported()
