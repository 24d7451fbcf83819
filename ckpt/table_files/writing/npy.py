"""Writes numpy's `.npy`, which is a header and then the elements."""

import io
import posixpath

import numpy as np

from ckpt.core.tensors.file_layout import FileLayout, Frame, Section
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.formats.file_output import file_output
from ckpt.formats.output import Footprint, Output
from ckpt.storage.location import Location
from ckpt.table_files.reading.npy import ids_beside
from ckpt.table_files.writing.base import TableFormat
from ckpt.transforms.rows.vectors import Vectors


class NpyFormat(TableFormat):
    name = "npy"
    dtypes = ("float16", "float32", "float64")

    def ids_file(self, location: Location) -> Location:
        return ids_beside(location)

    def removed_file(self, location: Location) -> Location:
        stem, suffix = posixpath.splitext(location.name)
        return location.parent / f"{stem}.removed{suffix}"

    def table_output(self, footprint: Footprint, vectors: Vectors) -> Output:
        return file_output(footprint, lambda save_id: npy_layout(vectors.table, vectors.embeddings))


def npy_layout(key: str, tensor: LazyTensor) -> FileLayout:
    header = io.BytesIO()
    fields = {"descr": tensor.dtype.str, "fortran_order": False, "shape": tuple(map(int, tensor.shape))}
    np.lib.format.write_array_header_1_0(header, fields)
    return FileLayout([Section(key, tensor, Frame(header.getvalue()))])


NPY = NpyFormat()
