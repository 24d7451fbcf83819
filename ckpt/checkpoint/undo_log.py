"""The record of a commit that takes several steps. While it exists, the folder is neither old nor new."""

from __future__ import annotations

import json

import msgspec

from ckpt.core.errors import parsing, some
from ckpt.core.text import GiB
from ckpt.formats.names import SCRATCH
from ckpt.storage.location import Location

UNDO_LOG = f"{SCRATCH}undo.json"
SET_ASIDE = f"{SCRATCH}old"


class UndoLog(msgspec.Struct):
    """What the commit changes.

    Attributes:
        added: the files that did not exist before.
        set_aside: the files that are moved into the folder `SET_ASIDE`, to make way.
    """

    added: list[str]
    set_aside: list[str]

    @staticmethod
    def read(folder: Location) -> UndoLog | None:
        file = folder / UNDO_LOG
        if file.info() is None:
            return None
        with parsing(file):
            return msgspec.convert(json.loads(file.read_bytes(GiB)), UndoLog)

    def write(self, folder: Location) -> None:
        # Unlike msgspec, json can write a file name that is not UTF-8.
        (folder / UNDO_LOG).write_bytes(json.dumps(msgspec.to_builtins(self), indent=2).encode())
        folder.sync_folder()

    def advice(self, folder: Location) -> str:
        """Says how to get a whole checkpoint back."""
        if not self.set_aside:
            return f"{folder} is incomplete: the job that writes it has not finished its commit. Run it again."
        remove_added = f"remove {some(self.added)} if there (`added` in {UNDO_LOG}), " if self.added else ""
        return (
            f"{folder} is between two checkpoints: a job stopped while it replaced one with the other. Nothing is "
            "lost. For the new one, run that job again with --overwrite --resume. For the old one, "
            f"{remove_added}move everything in {folder / SET_ASIDE} back into {folder}, and remove {UNDO_LOG}."
        )
