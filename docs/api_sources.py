"""Tells the API reference that `jshard.models` lies in models/, beside the package's own folder."""

from pathlib import Path
from typing import Any

import griffe


class SiblingModels(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, loader: griffe.GriffeLoader, **_: Any) -> None:
        if pkg.name != "jshard":
            return
        root = pkg.filepath.parents[1]
        for path in sorted((root / "models").rglob("*.py"), key=_packages_first):
            *packages, name = path.relative_to(root).with_suffix("").parts
            if name == "__init__":
                name = packages.pop()
            parent = pkg[packages] if packages else pkg
            module = griffe.visit(
                name,
                path,
                path.read_text(encoding="utf-8"),
                parent=parent,
                extensions=loader.extensions,
                docstring_parser=loader.docstring_parser,
                docstring_options=loader.docstring_options,
                modules_collection=loader.modules_collection,
            )
            parent.set_member(name, module)


def _packages_first(path: Path) -> tuple[int, bool]:
    return len(path.parts), path.name != "__init__.py"
