"""In a checkout, `jshard.models` and `jshard.scripts` lie beside this folder rather than in it."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_HERE = Path(__file__).parent


class _SiblingFinder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_sibling = name in ("jshard.models", "jshard.scripts")
        return PathFinder.find_spec(name, [str(_HERE.parent)]) if is_sibling else None


def find_siblings() -> None:
    if not (_HERE / "models" / "__init__.py").exists():
        sys.meta_path.insert(0, _SiblingFinder())
