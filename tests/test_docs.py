"""Runs the commands and snippets of each page, in order, and holds the reference pages against the code."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import click
import pytest

import ckpt
import cli
import converters
from benchmarks import chart
from ckpt.core.notes import INEXACT
from ckpt.deltas.records import DeltaRecord, FamilyRecord, ParentRecord, ShardRecord
from ckpt.formats.manifest import Manifest
from ckpt.tables.table import TableRecord

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
# Each sample has a test of its own, test_install.py installs, and these tests run inside the environment.
RUN_ELSEWHERE = re.compile(r"(?m)^(.* -m samples\.\w+|pip install|source \.venv|cd playground).*")


class Block(NamedTuple):
    """A fenced block of a page.

    `flags` follow the language. For `text`, `exit=1` is the commands' status, `varies` frees its numbers, and `sizes`
    frees only its sizes, which include metadata of varying length.
    """

    language: str
    flags: str
    code: str


def blocks(page):
    return [Block(*found) for found in re.findall(r"(?ms)^```(\w+)([^\n]*)\n(.*?)^```", page.read_text())]


def bash(script, status=0):
    """Returns stdout and stderr together."""
    environment = {**os.environ, **ENVIRONMENT, "ROOT": str(ROOT)}
    command = ["bash", "-euo", "pipefail", "-c", script]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == status, f"{script}\n{done.stdout}"
    return done.stdout


def run_blocks(page):
    """Yields each `text` block with what the block before it has printed."""
    names = {}
    printed = ""
    for block, following in zip(blocks(page), [*blocks(page)[1:], Block("", "", "")]):
        if block.language == "sh":
            script = re.sub(
                r"(?m)^make (\w+).*", r'make -n -C "$ROOT" \1 >/dev/null', RUN_ELSEWHERE.sub("", block.code)
            )
            printed = bash(script, status=int("exit=1" in following.flags))
        elif block.language == "text":
            yield block, printed.replace(f"{os.getcwd()}/", "")
        else:
            added = "".join(re.findall(r"(?m)^\+(.*\n)", block.code))
            with contextlib.redirect_stdout(io.StringIO()) as stdout:
                exec({"python": block.code, "diff": added}[block.language], names)
            printed = stdout.getvalue()


def comparable(text, flags):
    """Leaves out what differs from run to run."""
    text = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "", text)
    text = re.sub(r" in [\d.]+ s\b", "", text)
    if "sizes" in flags:
        text = re.sub(r"[\d.]+ [KM]iB *", "", text)
    if "varies" in flags:
        return re.sub(r"[-\d.,█ ]+(e-\d*)?", "", text).split()
    return text


@pytest.fixture(scope="module")
def playground(tmp_path_factory):
    from samples import checkpoints
    from samples.local_ranks import run_ranks

    run_ranks(2, checkpoints.job, folder := tmp_path_factory.mktemp("playground"))
    return folder


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.long_except("README.md", "runs.md", "deltas.md")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_every_command_and_snippet_runs(page, playground, monkeypatch, request):
    """The pages share one playground, as they do for a reader. So none may change what it finds there."""
    monkeypatch.chdir(playground)
    monkeypatch.syspath_prepend(playground)  # as for a Python that is started there
    found = files_in(playground)
    if any("s3://" in block.code for block in blocks(page)):
        request.getfixturevalue("s3")
    for block, printed in run_blocks(page):
        assert comparable(printed, block.flags) == comparable(block.code, block.flags)
    left = files_in(playground)
    assert [path for path in found if left.get(path) != found[path]] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((.*?)\)", page.read_text())):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert set(re.findall(r"docs/[\w-]+\.md", PAGES[0].read_text())) == {f"docs/{page.name}" for page in PAGES[2:]}


def test_the_manual_has_every_command_and_the_help_every_option():
    page, commands = (ROOT / "docs/cli.md").read_text(), cli.main.commands
    options = [p for command in commands.values() for p in command.params if isinstance(p, click.Option)]
    assert all(option.help or option.hidden for option in options)
    flags = {flag for option in options for flag in option.opts}
    of_others = {"--help", "--standalone", "--nproc-per-node", "--max-restarts"}
    assert set(re.findall(r"--[a-z][a-z-]*", page)) <= flags | of_others
    assert set(re.findall(r"(?m)^\| `ckpt (\w+)", page)) == set(commands)


def test_the_help_has_every_command_under_a_task(run):
    assert sorted(re.findall(r"(?m)^  (\w+)  +[A-Z]", run("--help").stdout)) == sorted(cli.main.commands)


def test_the_api_reference_is_what_the_docstrings_say():
    from scripts import api_reference

    assert api_reference.PAGE.read_text() == api_reference.page(), "run `python -m scripts.api_reference`"
    packages = (ckpt, converters, ckpt.serving, ckpt.modules, ckpt.state)
    headings = re.findall(r"(?m)^### (\S+)", api_reference.page())
    assert {f"{package.__name__}.{name}" for package in packages for name in package.__all__} <= set(headings)


def test_the_format_page_has_every_field_and_another_every_inexact_note():
    def words(page):
        return set(re.findall(r"`(\w+)`", (ROOT / "docs" / page).read_text()))

    records = (Manifest, TableRecord, DeltaRecord, FamilyRecord, ShardRecord, ParentRecord)
    assert {name for record in records for name in record.__struct_fields__} <= words("manifest.md")
    assert set(INEXACT) <= words("diagnose.md")


def test_the_chart_shows_the_results():
    assert chart.CHART.read_text() == chart.draw()


@pytest.mark.long_except("ckpt reshard *")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ckpt re", "reshard"), ("ckpt reshard --wor", "--world-size --workers"), ("ckpt convert --to s", "safetensors")],
)
def test_completion_in_bash(typed, offered):
    call = f'COMP_WORDS=({typed}); COMP_CWORD={typed.count(" ")}; _ckpt_completion ckpt; echo "${{COMPREPLY[@]}}"'
    assert bash(f'eval "$(_CKPT_COMPLETE=bash_source ckpt)"; {call}').strip() == offered
