"""Opens a dump. Its arrays have no headers, so their shapes follow from the files' names and sizes, or are wrong."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ckpt.core.arrays import DTYPE_NAMES, DType, dtype_named
from ckpt.core.errors import DamagedError, some
from ckpt.core.reading.blobs import Payload
from ckpt.core.reading.checksums import crc32
from ckpt.core.text import MiB
from ckpt.core.topology import MAX_WORLD_SIZE
from ckpt.dynamic.reader import KEY, Column, Records, StoredDump
from ckpt.engine.receipts import Finding
from ckpt.storage.location import Location
from ckpt.tables.dumps import COUNTER_KEYS, FREQUENCIES, KEYS, OPTIMIZER_VALUES, SCORES, VALUES, ArrayFile, Dump

_MAX_META_BYTES = 16 * MiB


class DamagedDumpError(DamagedError):
    """A dump's files do not fit together, or its keys are not where they belong. The message has the first finding."""

    def __init__(self, message: str, findings: Sequence[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = findings

    @staticmethod
    def of(dump: Dump, findings: Sequence[Finding]) -> "DamagedDumpError":
        first = findings[0]
        message = (
            f"The dump of the dynamic table {dump.full_name!r} is damaged: {first.file} {first.problem}. "
            "Restore it from another copy; `ckpt verify` lists all the damage."
        )
        return DamagedDumpError(message, findings)


def open_dump(dump: Dump, folder: Location, sizes: Mapping[str, int], recorded: Mapping[str, Payload]) -> StoredDump:
    """Reads a dump's meta record, and none of its arrays.

    Args:
        dump: The names of its files.
        folder: The checkpoint's folder, from which those names start.
        sizes: The size of each file.
        recorded: The files that have a checksum, as they were written.

    Raises:
        DamagedDumpError: With all that is wrong, if a file is missing or its size does not fit the others.
    """
    return _Opener(dump, folder, sizes, recorded).open()


class _Opener:
    def __init__(self, dump: Dump, folder: Location, sizes: Mapping[str, int], recorded: Mapping[str, Payload]) -> None:
        self._recorded = recorded
        self._dump = dump
        self._folder = folder
        self._sizes = sizes
        self._files = dump.array_files()
        self._arrays = {file.array for file in self._files}
        self._findings: list[Finding] = []

    def open(self) -> StoredDump:
        self._world_size = self._only_world_size()
        meta, meta_bytes = self._read_meta()
        table = self._table(meta)
        counter = self._counter()
        self._raise_findings()
        return StoredDump(self._dump, meta, meta_bytes, table, counter)

    def _locate(self, path: str) -> Location:
        return self._folder / path if self._dump.is_inside else self._folder.parent / path.removeprefix("../")

    def _report(self, path: str, problem: str) -> None:
        self._findings.append(Finding(str(self._locate(path)), [self._dump.full_name], problem))

    def _raise_findings(self) -> None:
        if self._findings:
            raise DamagedDumpError.of(self._dump, self._findings)

    def _only_world_size(self) -> int:
        world_sizes = sorted({file.world_size for file in self._files})
        if len(world_sizes) > 1:
            self._report(
                self._dump.folder,
                f"holds files of {self._dump.table!r} for the world sizes {some(world_sizes)}, which the library "
                "refuses to load; remove those of the older dump",
            )
        for file in self._files:
            if not file.rank < file.world_size <= MAX_WORLD_SIZE:
                self._report(self._dump.path_of(file), "has a name whose rank and world size cannot be")
        self._raise_findings()
        return world_sizes[0]

    def _read_meta(self) -> tuple[dict[str, Any], bytes]:
        path = self._dump.meta_file
        if path not in self._sizes:
            self._report(path, "is missing, so the table's routing is unknown")
            return {}, b""
        data = self._locate(path).read_bytes(_MAX_META_BYTES)
        recorded = self._recorded.get(path)
        if recorded and recorded.size == len(data) and recorded.crc != crc32(data):  # another size shows an edit
            self._report(path, "does not match its CRC")
            return {}, b""
        try:
            meta = json.loads(data)
        except (ValueError, RecursionError) as error:
            self._report(path, f"is not JSON ({error})")
            return {}, b""
        if not isinstance(meta, dict) or not isinstance(meta.get("dist_type", ""), str):
            self._report(path, "is not a meta record, which is a JSON object whose `dist_type` is text")
            return {}, b""
        return meta, data

    def _table(self, meta: Mapping[str, Any]) -> Records:
        counts = self._key_counts(KEYS)
        # Later releases of the library dump in the table's own dtype, and state that and the width in the meta record.
        dim = meta.get("embedding_dim")
        stated = (dim,) if isinstance(dim, int) and dim > 0 else None
        values = self._column(VALUES, self._dtype(meta, "embedding_dtype"), counts, allowed=stated)
        columns = {KEYS: Column(KEY, 1, self._payloads(KEYS)), VALUES: values}
        if SCORES in self._arrays:
            columns[SCORES] = self._column(SCORES, KEY, counts, allowed=(1, 2))
        if OPTIMIZER_VALUES in self._arrays:
            allowed = _optimizer_widths(str(meta.get("opt_type")), values.width) if values.width else None
            dtype = self._dtype(meta, "optim_state_dtype")
            columns[OPTIMIZER_VALUES] = self._column(OPTIMIZER_VALUES, dtype, counts, allowed)
        return Records(KEYS, columns, [count or 0 for count in counts])

    def _dtype(self, meta: Mapping[str, Any], field: str) -> DType:
        name = meta.get(field) or "float32"
        if name not in DTYPE_NAMES:
            self._report(self._dump.meta_file, f"has {name!r} as its {field}, which is no dtype")
            self._raise_findings()
        return dtype_named(name)

    def _counter(self) -> Records | None:
        if self._arrays.isdisjoint((COUNTER_KEYS, FREQUENCIES)):
            return None
        counts = self._key_counts(COUNTER_KEYS)
        columns = {
            COUNTER_KEYS: Column(KEY, 1, self._payloads(COUNTER_KEYS)),
            FREQUENCIES: self._column(FREQUENCIES, KEY, counts, allowed=(1,)),
        }
        return Records(COUNTER_KEYS, columns, [count or 0 for count in counts])

    def _paths(self, array: str) -> list[str]:
        return [self._dump.path_of(ArrayFile(array, rank, self._world_size)) for rank in range(self._world_size)]

    def _payloads(self, array: str) -> list[Payload]:
        payloads = []
        for path in self._paths(array):
            size = self._sizes.get(path, 0)
            payload = self._recorded.get(path) or Payload(self._locate(path), 0, size, None, path)
            is_reported = any(finding.file == str(payload.blob) for finding in self._findings)
            if payload.size != size and not is_reported:
                self._report(path, f"has a size of {size:,} bytes, and was written with {payload.size:,}")
            payloads.append(payload)
        return payloads

    def _key_counts(self, array: str) -> list[int | None]:
        """Returns the number of keys on each rank, or None where their file does not tell."""
        counts: list[int | None] = []
        for path in self._paths(array):
            size = self._sizes.get(path)
            if size is not None and size % KEY.itemsize == 0:
                counts.append(size // KEY.itemsize)
                continue
            self._report(path, "is missing" if size is None else f"has a size of {size:,} bytes, not a multiple of 8")
            counts.append(None)
        return counts

    def _column(self, array: str, dtype: DType, counts: Sequence[int | None], allowed: Sequence[int] | None) -> Column:
        """Returns an array with the width that most ranks agree on, and reports the files that do not have it."""
        paths = self._paths(array)
        votes: Counter[int] = Counter()
        for path, count in zip(paths, counts):
            if count and path in self._sizes:
                width, rest = divmod(self._sizes[path], count * dtype.itemsize)
                is_possible = width in allowed if allowed else width > 0 or array != VALUES
                if is_possible and not rest:
                    votes[width] += 1
        # Files are more often cut short than lengthened, so the wider wins a tie.
        width = max(votes, key=lambda width: (votes[width], width), default=allowed[0] if allowed else 0)

        for path, count in zip(paths, counts):
            size = self._sizes.get(path)
            if size is None:
                if count != 0:  # a rank without keys has nothing to lose
                    self._report(path, "is missing")
            elif count and not votes and not allowed:
                self._report(path, f"has a size of {size:,} bytes, which fits no width for its {count:,} keys")
            elif count is not None and size != count * width * dtype.itemsize:
                needed = count * width * dtype.itemsize
                self._report(path, f"has a size of {size:,} bytes, where its {count:,} keys need {needed:,}")
        return Column(dtype, width, self._payloads(array))


def _optimizer_widths(opt_type: str, dim: int) -> Sequence[int] | None:
    """Returns how many values for each key an optimizer may have dumped, or None if it is not known."""
    widths = {
        "sgd": (0,),
        "exact_row_wise_adagrad": (1, 4, 8),  # earlier releases keep the padding of the value to 16 bytes
        "exact_adagrad": (dim,),
        "adam": (2 * dim,),
    }
    return widths.get(opt_type)
