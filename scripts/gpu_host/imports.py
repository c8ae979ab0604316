"""Try every library that the source imports, even late, and print the outcome as JSON."""

import ast
import importlib
import importlib.metadata
import json
import sys
from collections.abc import Iterator

from . import ROOT

_RUN_ELSEWHERE = ("peers/maxtext_step.py", "scripts/quality/*.py")


def imported_by(node: ast.AST) -> Iterator[str]:
    """The modules of other libraries, but for those that the code can do without."""
    if isinstance(node, ast.If) and "version_info" in ast.unparse(node.test):
        return
    handlers = node.handlers if isinstance(node, ast.Try) else []
    if any(x.type and "ImportError" in ast.unparse(x.type) for x in handlers):
        return
    names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        names = [node.module]
    yield from (x for x in names if x.partition(".")[0] not in {"jshard", *sys.stdlib_module_names})
    for child in ast.iter_child_nodes(node):
        yield from imported_by(child)


def main() -> None:
    paths = (x for folder in ("jshard", "models", "scripts") for x in (ROOT / folder).rglob("*.py"))
    paths = (x for x in paths if not any(map(x.match, _RUN_ELSEWHERE)))
    modules = sorted({name for path in paths for name in imported_by(ast.parse(path.read_bytes()))})
    errors: dict[str, str] = {}
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception as error:
            errors.setdefault(name.partition(".")[0], f"{type(error).__name__}: {error}")
    # Of two copies, the first on the path is the one in use.
    found = reversed(list(importlib.metadata.distributions()))
    versions = {package.name: package.version for package in found}
    print(json.dumps({"modules": len(modules), "errors": errors, "versions": versions}))


if __name__ == "__main__":
    main()
