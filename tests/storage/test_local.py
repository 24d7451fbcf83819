"""Local paths in all their spellings, and what only a file system has: links, inodes and atomic swaps."""

import errno
import os

import pytest

from ckpt.core.errors import ExistsError, LimitError, MissingFileError, StorageError, UsageError
from ckpt.storage import linux
from ckpt.storage.local import LOCAL
from ckpt.storage.location import Location, locate


def failing_with(code):
    def fail(*args, **options):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("prefix", ["", "file://", "FILE://", "file:", "file://localhost", "local://", "Local:"])
def test_every_spelling_names_the_local_file(tmp_path, prefix):
    assert locate(f"{prefix}{tmp_path}/./a//b/") == Location(LOCAL, f"{tmp_path}/a/b")


def test_urls_of_relative_paths_and_other_hosts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert locate("local://a") == locate("file://./a") == locate("a") == locate(tmp_path / "a")
    assert locate("./s3://a").path == f"{tmp_path}/s3:/a"
    with pytest.raises(UsageError, match="three slashes"):
        locate("file://otherhost/a")


def test_escapes_are_decoded_in_urls_unless_a_file_has_that_name(tmp_path):
    path = tmp_path / os.fsdecode(b"a b%41#?\xe9")
    assert locate(path.as_uri()).path == str(path)
    literal = tmp_path / "50%25"
    assert locate(literal).path == str(literal)
    literal.mkdir()
    assert locate(f"file://{literal}/new").path == f"{literal}/new"


def test_only_a_link_before_dot_dot_is_followed(tmp_path):
    (tmp_path / "disk/step/sub").mkdir(parents=True)
    (tmp_path / "latest").symlink_to("disk/step")
    assert locate(f"{tmp_path}/latest/..").path == f"{tmp_path}/disk"
    assert locate(f"{tmp_path}/latest/sub/../..").path == f"{tmp_path}/disk"
    assert locate(f"{tmp_path}/latest/sub/..").path == f"{tmp_path}/latest"
    assert locate(tmp_path / "latest/new").resolved().path == f"{tmp_path}/disk/step/new"


def test_links_that_loop_or_dangle_are_passed_over_and_removed(tmp_path):
    folder = locate(tmp_path / "step")
    (folder / "model/a").write_bytes(b"a")
    locate(tmp_path / "outside/b").write_bytes(b"b")
    links = {
        "alias": "model",
        "here": ".",
        "up": "..",
        "model/up": "..",
        "own": "own",
        "gone": "x",
        "out": "../outside",
    }
    for name, target in links.items():
        (tmp_path / "step" / name).symlink_to(target)
    assert list(folder.walk()) == ["alias/a", "model/a", "out/b"]
    folder.remove_tree()
    assert os.listdir(tmp_path) == ["outside"]
    assert (tmp_path / "outside/b").exists()


def test_a_chain_of_doubled_links_is_not_walked_along_every_path(tmp_path):
    for level in range(15):
        locate(tmp_path / f"{level}/f").write_bytes(b"")
        for name in ("left", "right"):
            (tmp_path / f"{level}/{name}").symlink_to(f"../{level + 1}")
    assert 15 <= len(locate(tmp_path / "0").walk()) <= 30


def test_deep_folders_are_walked(tmp_path):
    name = "d/" * 50 + "f"
    locate(tmp_path / name).write_bytes(b"")
    assert list(locate(tmp_path).walk()) == [name]


def test_exchange_swaps_folders_or_says_that_it_cannot(tmp_path, monkeypatch):
    for name in ("a", "b"):
        locate(tmp_path / name / name).write_bytes(b"")
    assert LOCAL.exchange(f"{tmp_path}/a", f"{tmp_path}/b")
    assert os.listdir(tmp_path / "a") == ["b"]
    with pytest.raises(MissingFileError, match="No such file"):
        LOCAL.exchange(f"{tmp_path}/a", f"{tmp_path}/absent")
    monkeypatch.setattr(linux, "exchange", failing_with(errno.EINVAL))
    assert not LOCAL.exchange(f"{tmp_path}/a", f"{tmp_path}/b")


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_an_exclusive_move_replaces_nothing(has_hard_links, tmp_path, monkeypatch):
    if not has_hard_links:
        monkeypatch.setattr(os, "link", failing_with(errno.EXDEV))
    (tmp_path / "a").write_bytes(b"a")
    (tmp_path / "b").write_bytes(b"b")
    LOCAL.move(f"{tmp_path}/a", f"{tmp_path}/sub/a", exclusive=True)
    with pytest.raises(ExistsError, match="exists"):
        LOCAL.move(f"{tmp_path}/b", f"{tmp_path}/sub/a", exclusive=True)
    assert (tmp_path / "sub/a").read_bytes() == b"a" and not (tmp_path / "a").exists()
    monkeypatch.setattr(os, "link", failing_with(errno.EIO))
    with pytest.raises(StorageError, match="Input/output error"):
        LOCAL.move(f"{tmp_path}/b", f"{tmp_path}/c", exclusive=True)


def test_the_stamp_shows_a_replaced_file_but_not_a_new_link(tmp_path):
    file = locate(tmp_path / "a")
    file.write_bytes(b"old")
    before = file.info()
    time = os.stat(file.path).st_mtime_ns
    os.link(file.path, tmp_path / "b")
    assert file.info() == before
    file.write_bytes(b"new")
    os.utime(file.path, ns=(time, time))
    assert file.info().stamp != before.stamp


def test_a_file_past_a_limit_is_not_called_damaged(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    with pytest.raises(LimitError, match="past the limit"):
        locate(tmp_path / "a").read_bytes(2)


def test_a_wrapped_file_system_does_not_hide_an_overlap(tmp_path):
    source = locate(tmp_path / "a")
    options = {"target_protocol": "file"}
    for url in (f"simplecache://{tmp_path}/a", f"filecache://file://{tmp_path}/a/sub"):
        assert source.contains(locate(url, options))
    assert source.contains(locate("dir://a", {**options, "path": str(tmp_path)}))
    assert not source.contains(locate("dir://b", {**options, "path": str(tmp_path)}))
    with pytest.raises(UsageError, match="last URL alone"):
        locate(f"simplecache::file://{tmp_path}/a")
