"""Runs the commands and snippets of each page, in order, and holds the reference pages against the code."""

import dataclasses
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

import ckpt
import cli
import converters
from benchmarks import chart
from ckpt.core.notes import INEXACT
from ckpt.formats.manifest import Manifest
from ckpt.tables.table import TableRecord

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
# Each sample has a test of its own, test_install.py installs, and these tests run inside the environment.
RUN_ELSEWHERE = re.compile(r"(?m)^(.* -m samples\.\w+|pip install|source \.venv|cd playground).*")


def blocks(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text())


def bash(script, **environment):
    environment = {**os.environ, **ENVIRONMENT, **environment}
    done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def playground(tmp_path_factory):
    from samples import checkpoints
    from samples.local_ranks import run_ranks

    run_ranks(2, checkpoints.job, folder := tmp_path_factory.mktemp("playground"))
    for step in (10, 20):  # as samples.train leaves them
        shutil.copytree(folder / "step-100", folder / f"runs/demo/step-{step}")
    return folder


def names_in_snippets():
    import torch
    from torchrec.distributed import sharding_plan as sp

    from samples import serve

    model, meta_model = serve.Model("cpu"), serve.Model()
    optimizer = torch.optim.Adagrad(model.parameters())
    plan = serve.plan_for(meta_model, "cpu", user=sp.row_wise(), item=sp.table_wise(1))
    return {"ckpt": ckpt, "path": "path", "state": {"model": model}, **locals()}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_every_command_and_snippet_runs(page, playground, tmp_path, monkeypatch, request):
    monkeypatch.chdir(shutil.copytree(playground, tmp_path / "playground"))
    if any("s3://" in code for _, code in blocks(page)):
        request.getfixturevalue("s3")
    names, printed = names_in_snippets(), ""
    for language, code in blocks(page):
        if language == "sh":
            printed = bash(
                re.sub(r"(?m)^make ", 'make -n -C "$ROOT" >&2 ', RUN_ELSEWHERE.sub("", code)), ROOT=str(ROOT)
            )
        elif language == "text":  # what the commands before it print
            assert re.sub(r"\S*playground/", "", printed).startswith(code)
        else:
            added = "".join(re.findall(r"(?m)^\+(.*\n)", code))
            exec({"python": code, "diff": added}[language], names)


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


def test_the_command_reference_has_every_option():
    page, commands = (ROOT / "docs/cli.md").read_text(), cli.main.commands
    options = {flag for c in commands.values() for p in c.params if isinstance(p, click.Option) for flag in p.opts}
    assert set(re.findall(r"--[a-z-]*[a-z]", page)) == {*options, "--help", "--version"}
    assert set(re.findall(r"(?m)^\| `ckpt (\w+)", page)) == set(commands)


@pytest.mark.slow
def test_the_api_reference_has_every_name_and_argument():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    packages = (ckpt, converters, ckpt.serving, ckpt.modules, ckpt.state)
    public = {name: getattr(package, name) for package in packages for name in package.__all__}
    functions = [item for item in public.values() if inspect.isfunction(item)]
    arguments = {
        name
        for f in (*functions, ckpt.Checkpointer, ckpt.CheckpointManager, ckpt.Topology)
        for name in inspect.signature(f).parameters
    }
    assert {*public, *arguments, *(field.name for field in dataclasses.fields(converters.Result))} <= words


def test_the_manifest_reference_has_every_field():
    words = set(re.findall(r"`(\w+)`", (ROOT / "docs/manifest.md").read_text()))
    assert {*Manifest.__struct_fields__, *TableRecord.__struct_fields__, *INEXACT} <= words


def test_the_chart_shows_the_results():
    assert chart.CHART.read_text() == chart.draw()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ckpt re", "reshard"), ("ckpt reshard --wor", "--world-size --workers"), ("ckpt convert --to s", "safetensors")],
)
def test_completion_in_bash(typed, offered):
    call = f'COMP_WORDS=({typed}); COMP_CWORD={typed.count(" ")}; _ckpt_completion ckpt; echo "${{COMPREPLY[@]}}"'
    assert bash(f'eval "$(_CKPT_COMPLETE=bash_source ckpt)"; {call}').strip() == offered
