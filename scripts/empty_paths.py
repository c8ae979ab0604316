"""An empty path, as an unset shell variable leaves, would otherwise mean the working folder."""

import itertools
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from jshard import ShardingError
from jshard.utils.files.disk import require_local

# Flags that take a name or a path, and so are typed as text. For --tokenizer, --base, --hardware
# and the like, an empty text has always meant the default.
_NAMES_OR_PATHS = ("model", "adapter", "chat_template", "data", "validation_data")


class NoEmptyPaths(TyperCommand):
    """Once parsed, "" and "." are the same path, so it looks at what was typed."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pairs = [*itertools.pairwise(args), *(x.split("=", 1) for x in args if "=" in x)]
        rest = super().parse_args(ctx, args)
        for option in self.params:
            typed = [value for flag, value in pairs if flag in option.opts]
            require_named(option, typed, ctx.params.get(option.name))
        return rest


def require_named(option: Any, typed: Any, parsed: Any = None) -> None:
    """`typed` is a string or several, and `parsed` is what the option made of that."""
    is_path = option.name in _NAMES_OR_PATHS or any(isinstance(x, Path) for x in _each(parsed))
    if is_path and any(isinstance(x, str) and not x.strip() for x in _each(typed)):
        raise ShardingError(f"{option.opts[0]} is empty. Give it a path, or leave it out.")
    for path in _each(parsed):
        if isinstance(path, Path):
            require_local(option.opts[0], path)


def _each(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
