import pytest

from ckpt.core.errors import UsageError
from ckpt.core.text import format_size, pairs, parse_count, parse_options, parse_size, printable


@pytest.mark.parametrize("text", ["1000000", "1_000_000", "1,000,000", "10_00_000"])
def test_counts(text):
    assert parse_count(text) == 1_000_000


@pytest.mark.parametrize(
    "text",
    ["", "1,5", "1,50", "1,5000", "1000,000", "0,500", ",100", "1,", "_1", "1_", "1__0", "1_000,000", "1.5", "-1"],
)
def test_a_misplaced_separator_makes_no_count(text):
    assert parse_count(text) is None


def test_a_count_fits_an_int64():
    assert parse_count(str(2**63 - 1)) == 2**63 - 1
    assert parse_count(str(2**63)) is None
    assert parse_count("9" * 5000) is None


@pytest.mark.parametrize(
    ("text", "size"), [("512M", 2**29), (" .5 GiB", 2**29), ("4.1GB", 4_100_000_000), ("100b", 100), (1e9, 10**9)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["1,5G", "1.5", "1 0M", "-1M", "M", "9" * 400])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(UsageError, match="512MiB"):
        parse_size(text)


def test_options_nest_and_names_stay_text():
    options = parse_options(["anon=True", "s3.config.timeout=5", "secret=123", "profile=1e5", "url=a=b"])
    assert options == {"anon": True, "s3": {"config": {"timeout": 5}}, "secret": "123", "profile": "1e5", "url": "a=b"}


@pytest.mark.parametrize("texts", [["anon"], ["=1"], ["a=1", "a.b=2"], ["a.b=2", "a=1"]])
def test_options_that_clash_are_refused(texts):
    with pytest.raises(UsageError, match="KEY=VALUE"):
        parse_options(texts)


def test_pairs():
    assert pairs(["user = 5", "7"]) == [("user ", "5"), ("*", "7")]  # a name may end in a space
    assert pairs({"user": 5}) == pairs("user=5")


def test_text_for_people():
    assert [format_size(size) for size in (1023, 1536, 2**50)] == ["1023 B", "1.5 KiB", "1024.0 TiB"]
    assert printable("é\x1b\udce9") == r"é\x1b\udce9"
