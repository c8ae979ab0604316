"""Whatever a user could call or read in commit 2a6b28d is still there. More may be."""

import importlib
import inspect
import json
import tomllib

import pytest

from tests.helpers import ROOT, python
from tests.released import cases, surface
from tests.released.surface import REQUIRED


def breaks(released, current):
    """The facts that are gone, and the arguments that an old call would now have to add."""
    gone = {fact for fact in released - current if not fact.endswith(REQUIRED)}
    known = set(map(_callee, released))
    demands = {x for x in current - released if x.endswith(REQUIRED) and _callee(x) in known}
    return sorted(gone | demands)


def _callee(fact):
    return " ".join(fact.split()[:2]) if fact.startswith("jshard ") else fact.split("(")[0]


def test_only_a_change_that_would_stop_an_old_call_counts():
    def facts(function):
        return set(surface._signature_facts("f", function))

    old = facts(lambda a, b=1, *, c=2: None)
    assert not breaks(old, facts(lambda a=0, b=1, c=2, d=3: None))
    for changed in [
        lambda a, b=1: None,
        lambda a, *, b=1, c=2: None,
        lambda a, c=2, b=1: None,
        lambda a, b=0, *, c=2: None,
        lambda x, b=1, *, c=2: None,
        lambda a, b=1, *, c=2, d: None,
    ]:
        assert breaks(old, facts(changed))


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("python", surface.python_facts),
        ("results", surface.result_facts),
        ("flags", surface.flag_facts),
    ],
)
def test_no_name_argument_or_flag_is_lost(released, name, facts):
    assert breaks(released[name], set(facts())) == []


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(pytest.param(*x, id=x[0]) for x in cases.JSON_COMMANDS.items()),
        *(
            pytest.param(*x, id=x[0], marks=pytest.mark.slow)
            for x in cases.SLOW_JSON_COMMANDS.items()
        ),
        *(
            pytest.param(*x, id=x[0], marks=pytest.mark.cuda)
            for x in cases.CUDA_JSON_COMMANDS.items()
        ),
    ],
)
def test_no_json_field_is_lost(released, files, name, arguments):
    assert breaks(released[name], cases.command_facts(name, arguments)) == []


@pytest.mark.parametrize(
    "name",
    ["overlap_table", "solver_tables", "bench.loading", *surface.BENCHMARKS_WITH_FLAGS],
)
def test_the_documented_modules_are_still_programs(name):
    module = importlib.import_module(f"jshard.scripts.{name}")
    if hasattr(module, "__path__"):
        module = importlib.import_module(f"{module.__name__}.__main__")
    assert '\nif __name__ == "__main__":\n' in inspect.getsource(module)


def test_the_command_is_installed_under_its_name():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts["jshard"] == f"{surface.main.__module__}:main"


PLUGIN = "import jshard.models; OURS = jshard.models.llama_like('ours', 'OursForCausalLM')"


@pytest.mark.slow
def test_python_m_jshard_knows_a_policy_from_the_entry_point(tmp_path, files):
    config = files / "base" / "config.json"
    config.write_text(config.read_text().replace("llama", "ours").replace("Llama", "Ours"))
    (tmp_path / "ours.py").write_text(PLUGIN)
    (info := tmp_path / "ours-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: ours\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jshard.policies]\nours = ours:OURS\n")
    start = (
        f"import runpy, sys; sys.path.append({str(tmp_path)!r}); "
        "runpy.run_module('jshard', run_name='__main__')"
    )
    result = python("-c", start, "plan", "--model", config.parent, "--json")
    assert result.returncode == 0, result.stderr
    shapes = {x["path"]: x["shape"] for x in json.loads(result.stdout)["parameters"]}
    assert shapes["embed/embedding"] == [256, 4]


@pytest.mark.parametrize("folder", ["tests", "docs", "examples"])
def test_the_checkouts_other_folders_are_not_in_the_package(folder):
    assert (ROOT / folder).is_dir()
    with pytest.raises(ModuleNotFoundError, match=f"jshard.{folder}"):
        importlib.import_module(f"jshard.{folder}")


def test_few_files_lie_loose_in_the_package():
    assert 0 < sum(path.is_file() for path in (ROOT / "jshard").iterdir()) <= 8
