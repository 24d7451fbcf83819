"""Skips the tests of what the installed TorchRec lacks."""

import pytest

from ckpt.state.compat.releases import installed_release


def has_torchrec(release):
    """Whether the installed TorchRec is this release or a later one."""
    installed = installed_release()
    return installed is None or installed >= tuple(map(int, release.split(".")))


def needs_torchrec(release, feature):
    return pytest.mark.skipif(not has_torchrec(release), reason=f"TorchRec before {release} lacks {feature}")


def with_collisions_in_2d(spec):
    """The parameter of a 2D test whose model has a managed-collision module."""
    return pytest.param(spec, marks=needs_torchrec("1.7", "managed collision under 2D sharding"))


def on_each_release(value):
    """The parameter of a case that `make test TORCHREC=...` runs."""
    return pytest.param(value, marks=pytest.mark.each_release)
