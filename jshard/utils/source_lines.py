"""Which line of a stack of calls is the user's own."""

import functools
import site
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

_JSHARD = Path(__file__).parents[1]
_MODELS_AND_COMMANDS = (_JSHARD / "models", _JSHARD / "scripts")


def users_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """The first of the files and lines that is in no library. jshard's models count as a user's."""
    lines = (f"{Path(*Path(file).parts[-2:])}:{line}" for file, line in frames if _is_users(file))
    return next(lines, None)


def blame(error: BaseException) -> str:
    """` at FILE:LINE`, if the user's code led to `error`."""
    frames = traceback.extract_tb(error.__traceback__)
    line = users_line((frame.filename, frame.lineno or 0) for frame in reversed(frames))
    return f" at {line}" if line else ""


@functools.cache
def _is_users(file: str) -> bool:
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    is_library = any(Path(file).is_relative_to(x) for x in (*libraries, str(_JSHARD)))
    is_library |= file.startswith("<frozen") or "site-packages" in Path(file).parts
    return not is_library or any(map(Path(file).is_relative_to, _MODELS_AND_COMMANDS))
