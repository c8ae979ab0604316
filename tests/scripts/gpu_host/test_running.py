import importlib.util
import json
import subprocess
import sys
import time
import zipfile

import psutil
import pytest
import typer

from jshard.scripts.gpu_host import running, wheels
from jshard.scripts.gpu_host.__main__ import main
from jshard.scripts.gpu_host.findings import Findings
from jshard.scripts.gpu_host.parts import PARTS, Host, Part
from jshard.scripts.main import app
from tests.helpers import ROOT, python

HERE = "{}.{}".format(*sys.version_info)


def part(code, **options):
    def read(output):
        return Findings(True, [], json.loads(output.stdout))

    return Part(lambda host, scratch: ["-S", "-c", code], read, **options)


def run(parts, folder, minutes=None, again=False, gpus=()):
    host = Host(folder / "out", gpus)
    status = running.run(parts, host, folder / "wheels", minutes=minutes, again=again)
    return status, json.loads((host.out / running.RESULTS).read_text())["parts"]


def statuses(results):
    return [result["status"] for result in results.values()]


def write_wheel(folder, name, version, *needs):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Requires-Dist: {need}" for need in needs]
        wheel.writestr(f"{name}.py", f"VERSION = {version}")
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\n")


def test_a_part_outlives_others_failures_and_runs_once(tmp_path):
    seen = tmp_path / "out" / running.RESULTS
    parts = {
        "first": part("import time; print(time.time())"),
        "broken": part("raise SystemExit('No \\x1b[2J luck.')"),
        "last": part(f"print(open({str(seen)!r}).read())"),
    }
    status, results = run(parts, tmp_path)
    assert (status, statuses(results)) == (1, ["ok", "failed", "ok"])
    assert statuses(results["last"]["figures"]["parts"]) == ["ok", "failed", "unfinished"]
    assert r"No \x1b[2J luck." in (tmp_path / "out" / running.SUMMARY).read_text()

    status, later = run({**parts, "broken": part("print(1)")}, tmp_path)
    assert (status, later["first"], later["broken"]["figures"]) == (0, results["first"], 1)
    assert run(parts, tmp_path, again=True)[1]["first"]["figures"] > results["first"]["figures"]
    assert len(list((tmp_path / "out").iterdir())) == 3


def test_a_part_that_hangs_is_ended_with_its_children(tmp_path):
    code = "import os, time\nif pid := os.fork(): print(pid)\ntime.sleep(600)"
    status, results = run({"hangs": part(code, seconds=2), "next": part("print(1)")}, tmp_path)
    assert (status, statuses(results)) == (1, ["timed out", "ok"])
    child = results["hangs"]["figures"]
    time.sleep(0.5)
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_what_cannot_run_is_said(tmp_path):
    status, results = run({"late": part("print(1)")}, tmp_path, minutes=0.1, gpus=("one",))
    assert (status, statuses(results)) == (1, ["not started"])
    status, results = run({"late": part("print(1)", needs_pairs=True)}, tmp_path, gpus=("one",))
    assert (status, statuses(results)) == (0, ["left out"])
    with pytest.raises(running.UsageError, match="A rehearsal and a real run"):
        run({}, tmp_path)


@pytest.mark.parametrize("name", PARTS)
def test_a_real_part_is_short_and_has_real_flags(name, tmp_path):
    assert PARTS[name].seconds < 8 * 60
    _, module, *arguments = PARTS[name].arguments(Host(tmp_path, ("one",), tmp_path), tmp_path)
    assert not [x for x in arguments if "tiny" in x or "cpu" in x]
    if module == "jshard":
        command = typer.main.get_command(app).commands[arguments[0]]
        command.make_context(arguments[0], arguments[1:])


def test_it_starts_on_the_standard_library_alone():
    result = python("-S", "-m", "scripts.gpu_host", "run", "everything")
    assert (result.returncode, result.stdout) == (2, "")
    assert "'everything' is not one of the parts imports, check" in result.stderr


def test_a_host_with_no_gpu_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["run", f"--out={tmp_path}"]) == 2
    assert "add --rehearse" in capsys.readouterr().err


@pytest.mark.slow
def test_only_what_the_host_lacks_is_packed_and_found(tmp_path, monkeypatch):
    index, packed = tmp_path / "index", tmp_path / "wheels"
    write_wheel(index, "jax", 1)
    write_wheel(index, "jax", 2)
    write_wheel(index, "reader", 1, "jax", "helper")
    write_wheel(index, "reader", 2, "jax>=2")
    write_wheel(index, "helper", 1)
    (tmp_path / "pyproject.toml").write_text(
        'project = {dependencies = ["jax", "reader"], optional-dependencies = {test = []}}'
    )
    (tmp_path / "list").write_bytes(b"\xef\xbb\xbfJAX==1+cuda\r\njaxlib\r\n")
    monkeypatch.setattr(wheels, "ROOT", tmp_path)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    assert wheels.pack(tmp_path / "list", HERE, "x86_64", packed).endswith("helper==1 reader==1.")
    _, results = run({"uses": part("import helper, reader; print(reader.VERSION)")}, tmp_path)
    assert results["uses"]["figures"] == 1


@pytest.mark.parametrize(
    ("listed", "message"), [("numpy==2", "must list jax"), ("jax  0.11.2", "NAME==VERSION")]
)
def test_a_wrong_list_of_packages_is_refused(tmp_path, capsys, listed, message):
    (tmp_path / "list").write_text(listed)
    assert main(["pack", str(tmp_path / "list"), f"--wheels={tmp_path / 'wheels'}"]) == 2
    assert message in capsys.readouterr().err


def test_wheels_for_another_python_are_refused(tmp_path):
    (tmp_path / wheels.MANIFEST).write_text('{"version": 1, "python": "3.9", "wheels": []}')
    with pytest.raises(wheels.UsageError, match=f"Pack them again with --python {HERE}"):
        wheels.unpack(tmp_path, tmp_path / "site")


@pytest.mark.slow
def test_a_rehearsal_runs_every_part(tmp_path):
    """Without PyTorch, exactly what needs it fails."""
    (tmp_path / "wheels").mkdir()
    flags = ["--rehearse", f"--out={tmp_path}", f"--wheels={tmp_path / 'wheels'}"]
    command = [sys.executable, "-m", "scripts.gpu_host", "run", *flags]
    subprocess.run(command, cwd=ROOT, check=False, timeout=3000)
    results = json.loads((tmp_path / running.RESULTS).read_text())["parts"]
    lacking = set() if importlib.util.find_spec("torch") else {"torch"}
    assert list(results) == list(PARTS)
    assert results.pop("imports")["figures"]["errors"].keys() == lacking
    for name, result in results.items():
        rows = (result["figures"] or {}).get("rows", [])
        excused = [row for row in rows if lacking and "torch" in row["case"]["contender"]]
        assert (result["exit_status"], result["status"]) == (0, "failed" if excused else "ok"), name
        assert [row for row in rows if row["error"]] == excused
        assert all("No module named 'torch'" in row["error"] for row in excused)
    assert any(line.endswith(" all-gather") for line in results["profile"]["lines"])
