"""Flags from a command line, a file or Python keywords, into the dataclasses that declare them."""

import dataclasses
import inspect
import itertools
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import typer
from typer import Context
from typer.core import TyperCommand
from upath import UPath

from jshard import ShardingError
from jshard.utils.defaults import is_given
from jshard.utils.errors import nearest
from jshard.utils.files.disk import require_local

# Flags that take a name or a path, and so are typed as text. For --tokenizer, --base, --hardware
# and the like, an empty text has always meant the default.
_NAMES_OR_PATHS = ("model", "adapter", "chat_template", "data", "validation_data")


def with_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """`command` for Typer: each field of a dataclass argument becomes a flag, declared once."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        n: p.annotation for n, p in parameters.items() if dataclasses.is_dataclass(p.annotation)
    }

    def flat(_context: Context, **values: Any) -> Any:
        for name, group in groups.items():
            given = {}
            for field in dataclasses.fields(group):
                value, source = values[field.name], _context.get_parameter_source(field.name)
                if field.default is dataclasses.MISSING or (source and source.name != "DEFAULT"):
                    given[field.name] = value
            values[name] = group(**given)
        return command(**{name: values[name] for name in parameters})

    shared = {k: x for g in groups.values() for k, x in inspect.signature(g).parameters.items()}
    flags = list(shared.values())
    flags += [parameter for name, parameter in parameters.items() if name not in groups]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    flags.insert(0, inspect.Parameter("_context", kind, annotation=Context))
    flat.__dict__["__signature__"] = inspect.Signature(flags)
    flat.__annotations__ = {flag.name: flag.annotation for flag in flags}
    flat.__doc__ = command.__doc__
    return flat


def some_flags(group: Any, names: Collection[str]) -> Any:
    """A dataclass of these of a group's flags, for a command that has no use for the others."""
    fields = [(x.name, x.type, x.default) for x in dataclasses.fields(group) if x.name in names]
    return dataclasses.make_dataclass(f"Some{group.__name__}", fields, frozen=True)


def call_with_flags(command: Callable[..., Any], flags: Mapping[str, Any]) -> Any:
    """`command(...)` as if each of `flags` had been typed. One that is None was not."""
    app = typer.Typer(add_completion=False)
    app.command(cls=NoEmptyPaths)(with_flags(command))
    parser, given = typer.main.get_command(app), {k: x for k, x in flags.items() if x is not None}
    arguments = ["--config", str(given.pop("config"))] if "config" in given else []
    context: Any = parser.context_class(parser)
    defaults = as_defaults(given, context)
    with parser.make_context("jshard", arguments, default_map=defaults) as parsed:
        return parser.invoke(parsed)


def as_keywords(*groups: Any) -> dict[str, Any]:
    """Dataclasses of flags as `call_with_flags` takes them."""
    found = {name: x for group in groups for name, x in vars(group).items() if is_given(x)}
    return {"set" if name == "settings" else name: x for name, x in found.items()}


def as_defaults(saved: Mapping[str, Any], context: typer.Context) -> dict[str, Any]:
    """A table of flags, from a file or from Python, checked as the command line is."""
    options: dict[str, Any] = {
        spelling: option
        for option in context.command.params
        for spelling in (*option.opts, *option.secondary_opts)
        if spelling.startswith("--") and spelling != "--config"
    }
    defaults: dict[str, Any] = {}
    for key, value in saved.items():
        spelling = f"--{key.replace('_', '-')}"
        if spelling not in options:
            known = (name.removeprefix("--") for name in options)
            raise ShardingError(f"{key!r} is not a flag. The nearest are {nearest(key, known)}")
        option = options[spelling]
        if option.name in defaults:
            raise ShardingError(f"{key!r} sets a flag that is already set")
        typed = _as_typed(key, value, option, context)
        if spelling in option.secondary_opts:
            typed = not option.process_value(context, typed)
        defaults[str(option.name)] = typed
    return defaults


def _as_typed(key: str, value: Any, option: Any, context: typer.Context) -> Any:
    """The value as it would be typed, so that 1.5 is no more a whole number here than there."""
    if isinstance(value, dict) and key in ("mesh", "set"):
        value = [f"{name}={x}" for name, x in value.items()]
        value = ",".join(value) if key == "mesh" else value
    values = value if option.multiple and isinstance(value, list | tuple) else [value]
    if not all(isinstance(x, str | numbers.Real | os.PathLike | UPath) for x in values):
        raise ShardingError(f"{key} must be a string, a number, true or false")
    typed = list(map(str, values)) if option.multiple else str(value)
    try:
        require_named(option, typed, option.process_value(context, typed))
    except typer.BadParameter as error:
        raise ShardingError(f"{key}: {error.message}") from error
    return typed


class NoEmptyPaths(TyperCommand):
    """An unset shell variable leaves "", which once it is parsed means the working folder."""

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
        if isinstance(path, Path) and option.name not in ("out", "config", "branch"):
            require_local(option.opts[0], path)


def _each(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
