"""The packages that an offline host lacks: downloaded where there is a network, unpacked there."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

from . import ROOT, UsageError

MANIFEST, VERSION = "wheels.json", 1
_PACKAGE = re.compile(r"([A-Za-z0-9][\w.-]*)(?:==([\w.!]+)(?:\+\S+)?)?(?: @ \S+)?")
_GLIBC_MINORS = range(17, 29)  # Nothing newer than JAX's own wheels need.


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def read_packages(path: Path) -> dict[str, str | None]:
    """Each package of a host's list, and its version if the list gives one."""
    packages = {}
    for line in path.read_text("utf-8-sig", errors="replace").splitlines():
        if not (line := line.partition("#")[0].strip()):
            continue
        if not (match := _PACKAGE.fullmatch(line)):
            raise UsageError(
                f"Cannot read {line[:80]!r} in {path}. Each line is NAME or NAME==VERSION, as "
                "`pip list --format=freeze` prints them."
            )
        packages[_normalized(match[1])] = match[2]
    if not {"jax", "jaxlib"} <= packages.keys():
        raise UsageError(
            f"{path} must list jax and jaxlib. They belong with the host's CUDA plugin, so they "
            "are never packed."
        )
    return packages


def pack(listed: Path, python: str, machine: str, folder: Path) -> str:
    """pip resolves jshard's needs around the host's versions, and fetches what is not listed."""
    if not re.fullmatch(r"3\.\d+", python):
        raise UsageError(f"--python {python} must be a version such as 3.12.")
    packages = read_packages(listed)
    if folder.exists() and any(folder.iterdir()) and not (folder / MANIFEST).exists():
        raise UsageError(f"{folder} holds files that were not packed. Choose another --wheels.")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [*project["dependencies"], *project["optional-dependencies"]["test"]]
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    target = [f"--python-version={python}", "--only-binary=:all:", "--quiet"]
    target += [f"--platform={platform}_{machine}" for platform in platforms]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        pins = "".join(f"{package}=={x}\n" for package, x in packages.items() if x)
        (scratch / "pins").write_text(pins)
        dry = ["--dry-run", "--ignore-installed", f"--target={name}", f"--report={name}/report"]
        _pip("install", *dry, f"--constraint={name}/pins", *target, *needs)
        found = (x["metadata"] for x in json.loads((scratch / "report").read_bytes())["install"])
        lacking = sorted(
            f"{x['name']}=={x['version']}" for x in found if _normalized(x["name"]) not in packages
        )
        if lacking:
            _pip("download", "--no-deps", f"--dest={name}", *target, *lacking)
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob("*.whl"):
            old.unlink()
        names = [Path(shutil.copy(x, folder)).name for x in sorted(scratch.glob("*.whl"))]
    manifest = {"version": VERSION, "python": python, "wheels": names}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))
    size = sum((folder / name).stat().st_size for name in names) / 2**20
    return f"Packed {size:.1f} MiB in {folder}: {' '.join(lacking) or 'nothing is lacking'}."


def _pip(*arguments: str) -> None:
    if subprocess.call([sys.executable, "-m", "pip", *arguments]):
        raise UsageError(
            "pip failed, and says why above. If a package of the host's is too old, delete its "
            "line from the list, and a newer one is packed."
        )


def unpack(folder: Path, site: Path) -> list[str]:
    """Put the packed wheels, if there are any, into `site`. Nothing is installed."""
    if not (folder / MANIFEST).exists():
        return []
    here = "{}.{}".format(*sys.version_info)
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (manifest["version"], manifest["python"]) != (VERSION, here):
            raise ValueError(f"they are for Python {manifest['python']}")
        for name in manifest["wheels"]:
            with zipfile.ZipFile(folder / name) as wheel:
                wheel.extractall(site)
    except (ValueError, LookupError, TypeError, OSError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"Cannot use the wheels in {folder}: {error}. Pack them again with --python {here}."
        ) from error
    return manifest["wheels"]
