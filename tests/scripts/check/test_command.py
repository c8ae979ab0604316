import json

import pytest

from jshard import ShardingError
from jshard.scripts.check.checks import CHECKS
from jshard.scripts.check.command import CheckFlags, check_command
from tests.helpers import python

CHECK = ("-m", "jshard", "check", "--cpu-devices", 4)


@pytest.mark.slow
def test_two_processes_pass_and_print_one_report(tmp_path):
    result = python(*CHECK, "--processes", 2, "--json", "--folder", tmp_path, "--timeout", 600)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert report["ok"] is True
    assert [name for name, x in checks.items() if x["ok"] and x["detail"]] == list(CHECKS)
    assert checks["devices"]["figures"]["count"] == 8
    links = checks["collectives"]["figures"]["bus_bandwidth"]
    assert list(links) == ["inside a host", "between hosts"]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_failure_gives_status_1_and_says_what_to_do(tmp_path):
    result = python(*CHECK, "--only=checkpoint", "--only=versions", "--folder", tmp_path / "none")
    words = " ".join(result.stdout.split())
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    assert words.startswith("ok versions")
    assert "FAILED checkpoint Cannot write to" in words
    assert words.endswith(f"{CHECKS['checkpoint'].advice} Failed: checkpoint.")


def test_an_unknown_check_is_refused():
    with pytest.raises(ShardingError, match="--only nccl is not one of the checks versions, "):
        check_command(CheckFlags(only=["nccl"]))
