"""An empty path, as an unset shell variable leaves, would otherwise mean the working folder."""

from typing import Any

from jshard import ShardingError

# Flags that take a name or a path, and so are typed as text.
_NAMES_OR_PATHS = (
    *("model", "base", "adapter", "tokenizer", "chat_template", "data", "validation_data"),
    *("compile_cache", "hardware", "auto_hardware"),
)


def require_named(option: Any, value: Any) -> None:
    """`value` is as it was typed: a string, or several."""
    is_path = option.type.name in ("path", "file", "directory") or option.name in _NAMES_OR_PATHS
    values = value if isinstance(value, list | tuple) else [value]
    if is_path and any(isinstance(x, str) and not x.strip() for x in values):
        raise ShardingError(f"{option.opts[0]} is empty. Give it a path, or leave it out.")
