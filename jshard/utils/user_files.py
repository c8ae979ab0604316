"""Functions and classes in the user's own files, which a flag names as FILE.py:NAME."""

import functools
import importlib.util
import sys
import traceback
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from jshard.utils.errors import ShardingError, nearest
from jshard.utils.files.disk import as_path


def load_callable(flag: str, entry: str, kind: str = "FUNCTION") -> Any:
    file, _, name = entry.rpartition(":")
    path = as_path(file)
    if path.suffix != ".py" or not path.is_file():
        raise ShardingError(f"{flag} {entry} must be FILE.py:{kind}, of a file that exists.")
    try:
        module = _imported(path.resolve(), path.read_bytes())
    except Exception as error:
        raise ShardingError(f"{flag} {entry} failed:\n{traceback.format_exc(-3)}") from error
    if not callable(found := getattr(module, name, None)):
        names = (x for x in vars(module) if not x.startswith("_"))
        raise ShardingError(
            f"{file} has no {kind.lower()} {name}. The nearest are {nearest(name, names)}."
        )
    return found


@functools.cache  # A file runs once for all of its names, and again if it changes.
def _imported(path: Path, source: bytes) -> ModuleType:
    name = f"jshard_user_{zlib.crc32(bytes(path)):x}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.path.insert(0, str(path.parent))  # as for a script
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(spec.loader.source_to_code(source, path), vars(module))
    return module
