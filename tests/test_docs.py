"""The manual builds, and its examples work."""

import importlib
import re
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

from jshard.scripts.main import main
from tests.doc_pages import MARKERS, PAGES, check_calls, check_flags, jshard_commands, read_blocks
from tests.helpers import ROOT, python

BLOCKS = {page: read_blocks((ROOT / page).read_text()) for page in PAGES}


def runs():
    """Each page once, and once more for each marker that some of its blocks need."""
    for page, blocks in BLOCKS.items():
        needs = {block.needs for block in blocks if block.is_runnable}
        for marker in [x for x in (None, *MARKERS) if x in needs]:
            marks = getattr(pytest.mark, marker or "slow")
            yield pytest.param(page, marker, marks=marks, id=f"{page} {marker or ''}".strip())


def run_command(arguments):
    with mock.patch.object(sys, "argv", ["jshard", *arguments]), pytest.raises(SystemExit) as end:
        main()
    assert not end.value.code, arguments


@pytest.mark.parametrize(("page", "marker"), list(runs()))
def test_the_examples_run(page, marker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")  # Dataclasses look their module up by name.
    monkeypatch.setitem(sys.modules, "example", module)
    last = max(block.line for block in BLOCKS[page] if block.needs == marker)
    for block in BLOCKS[page]:
        if block.needs not in (None, marker) or block.line > last:
            continue
        if "file" in block.marks:
            Path(block.marks["file"]).write_text(block.text)
        elif block.language == "python":
            exec(compile("\n" * block.line + block.text, ROOT / page, "exec"), vars(module))
        elif "run" in block.marks:
            commands = list(jshard_commands(block.text))
            assert commands, f"{page}:{block.line} has no jshard command to run"
            for arguments in commands:
                run_command(arguments)


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_and_calls_exist(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in BLOCKS[page]:
        if "file" in block.marks:
            Path(block.marks["file"]).write_text(block.text)
        elif block.language == "python":
            check_calls(block.text)
        elif block.language in ("sh", "bash"):
            for arguments in jshard_commands(block.text):
                check_flags(arguments)
            for module in re.findall(r"-m (jshard[\w.]*)", block.text):
                assert importlib.util.find_spec(module), module


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("srun jshard train --steps 3 \\\n --no-such-flag", "No such option"),
        ("jshard plan > plan.txt && python3 run.py train --zero 4", "3"),
        ("python -m jshard teach", "teach"),
    ],
)
def test_a_wrong_command_is_caught(script, message):
    (block,) = read_blocks(f"Text.\n\n```sh\n{script}\n```\n")
    *_, wrong = jshard_commands(block.text)
    with pytest.raises(Exception, match=message):
        check_flags(wrong)


def test_a_wrong_call_is_caught():
    with pytest.raises(TypeError, match="stages"):
        check_calls("plan = jshard.make_plan(init, mesh, stages=3)")


def test_the_readmes_links_lead_somewhere():
    links = re.findall(r"\]\(([\w./-]+)[#)]", (ROOT / "README.md").read_text())
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []


@pytest.mark.slow
def test_the_manual_builds_in_strict_mode_with_every_public_name(tmp_path):
    result = python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    assert result.returncode == 0, result.stderr
    reference = (tmp_path / "api" / "index.html").read_text()
    modules = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    names = [f"{x}.{name}" for x in modules for name in importlib.import_module(x).__all__]
    assert "jshard.models.load" in names
    assert [name for name in names if f'id="{name}"' not in reference] == []
