"""Set up .venv if need be, then run `jshard ARGS`, or the tests with `test [PYTEST ARGS]`."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / "python"


def set_up() -> None:
    wanted, installed = (ROOT / "pyproject.toml").read_bytes(), VENV / "installed.toml"
    if installed.exists() and installed.read_bytes() == wanted:
        return
    print(f"Installing jshard and what it needs into {VENV} ...", file=sys.stderr)
    venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    install = [str(PYTHON), "-m", "pip", "install", "--quiet", "--editable", ".[test]"]
    if subprocess.call(install, cwd=ROOT, stdout=sys.stderr):
        sys.exit("The installation failed; pip says why above.")
    installed.write_bytes(wanted)


def main(args: "list[str]") -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file is run before any version is checked)
        sys.exit("jshard needs Python 3.11 or later.")
    set_up()
    if args[:1] == ["test"]:
        pytest = ["-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
        return subprocess.call([str(PYTHON), *pytest, *args[1:]], cwd=ROOT)
    return subprocess.call([str(PROGRAMS / "jshard"), *args])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
