"""Makes sure that all ranks have opened one and the same save. On disks of their own they may not have."""

from ckpt.checkpoint.identity import content_id
from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.errors import CheckpointError
from ckpt.engine.ranks.team import Team
from ckpt.formats.digest import digest_of


def require_same_save(checkpoint: Checkpoint, team: Team) -> None:
    """Files of the same sizes and times are the same files. Others are compared by save id, or else by checksums."""
    if team.size == 1:
        return
    are_same_files = team.gather_and_broadcast(checkpoint.files.digest, lambda digests: len(set(digests)) == 1)
    if are_same_files:
        return
    contents = team.gather_and_broadcast(lambda: _content(checkpoint), lambda contents: contents)
    others = [rank for rank, content in enumerate(contents) if content != contents[0]]
    if others:
        raise CheckpointError(
            f"Ranks 0 and {others[0]} find different saves at {checkpoint.location}, and nothing was changed. "
            "Give all ranks the same storage, or copy one checkpoint to each."
        )


def _content(checkpoint: Checkpoint) -> str:
    source = checkpoint.source
    values = [value.encoded().shape for value in source.catalog.values().values()]
    return digest_of([content_id(source), list(source.catalog.entries), values])
