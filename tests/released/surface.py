"""The public surface of whichever jshard is imported, as sets of one-line facts.

A release keeps its promise if every fact of the last one is still among its own.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import runpy
import sys
from unittest import mock

import jax
import optax
import typer

import jshard
import jshard.models
from jshard.scripts.main import app, main

MODULES = ("jshard", "jshard.manual", "jshard.checkpoints", "jshard.models")
SPECIAL_METHODS = ("__call__", "__enter__", "__exit__", "__iter__")
BENCHMARKS_WITH_FLAGS = ("data.benchmark", "training.saving_benchmark")
REQUIRED = " is required"


def run(command_line, start=main, arguments=()):
    """What a command prints on stdout. It runs in this process, and must succeed."""
    printed, status = io.StringIO(), None
    with (
        mock.patch.object(sys, "argv", [*command_line.split(), *arguments]),
        contextlib.redirect_stdout(printed),
    ):
        try:
            start()
        except SystemExit as end:
            status = end.code
    assert not status, f"{command_line} ended with {status}"
    return printed.getvalue()


def python_facts():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path
            if isinstance(value, type):
                yield from _class_facts(path, value)
            elif callable(value):
                yield from _signature_facts(path, value)
            elif hasattr(value, "keys"):
                yield from (f"{path}[{key}]" for key in value)
    for preset in ("llama-tiny", "gpt2-tiny"):  # These are create's further keywords.
        fields = dataclasses.fields(jshard.models.PRESETS[preset])
        yield from (f"jshard.models.PRESETS[{preset}].{field.name}" for field in fields)


def _class_facts(path, cls):
    builtins = [base for base in cls.__mro__ if base.__module__ == "builtins"]
    yield from (f"{path} is a {base.__name__}" for base in builtins)
    if issubclass(cls, BaseException):
        return
    yield from _signature_facts(path, cls)
    for name in _public_names(cls):
        yield f"{path}.{name}"
        if inspect.isfunction(member := getattr(cls, name, None)):
            yield from _signature_facts(f"{path}.{name}", member)


def _public_names(value):
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    names = {*dir(value), *(field.name for field in fields)}
    return [name for name in names if not name.startswith("_") or name in SPECIAL_METHODS]


def _signature_facts(path, function):
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{path} takes {p.kind.description} arguments"
            continue
        subject = f"{path}({p.name})"
        if p.kind != p.KEYWORD_ONLY:
            yield f"{subject} is at position {position}"
        if p.kind != p.POSITIONAL_ONLY:
            yield f"{subject} is a keyword"
        if p.default is p.empty:
            yield subject + REQUIRED
        else:
            default = getattr(p.default, "__name__", None) or repr(p.default)
            yield f"{subject} defaults to {re.sub(' at 0x[0-9a-f]+', '', default)}"


def result_facts():
    """The attributes of the objects that calls return, whose classes are not exported."""
    params = {"w": jax.ShapeDtypeStruct((512, 1024), "float32")}
    batch, tx = jax.ShapeDtypeStruct((8, 512), "float32"), optax.sgd(0.1)

    def loss(params, x):
        return (x @ params["w"]).var()

    plan = jshard.solve(loss, params, batch, jshard.make_mesh(data=8), zero=0)
    step, state = jshard.make_train_step(loss, tx, plan), jshard.abstract_state(params, tx, plan)
    report = jshard.inspect(step, state, jshard.shard_batch(batch, plan))
    results = {
        "plan.placements[0]": plan.placements[0],
        "plan.prediction": plan.prediction,
        "plan.prediction.operations[0]": plan.prediction.operations[0],
        "plan.prediction.collectives[0]": plan.prediction.collectives[0],
        "report.collectives[0]": report.collectives[0],
        "report.findings[0]": report.findings[0],
        "hardware.chip": jshard.HARDWARE["h100"].chip,
    }
    for path, value in results.items():
        yield from (f"{path}.{name}" for name in _public_names(value))
    yield from json_fields("plan.bytes_per_device", plan.bytes_per_device)
    yield from json_fields("plan.to_json()", json.loads(plan.to_json()))
    yield from json_fields("plan.prediction.to_dict()", plan.prediction.to_dict())
    yield from json_fields("report.to_dict()", report.to_dict())
    yield from json_fields("report.to_trace()", report.to_trace())


def flag_facts():
    for name, command in typer.main.get_command(app).commands.items():
        for p in command.params:
            is_option = p.param_type_name == "option"
            usage, _ = p.get_help_record(command.context_class(command)) or ("", "")
            choices = re.findall(r"(?<=[ <\[|])[a-z][\w.-]*", usage) if "|" in usage else []
            for spelling in [*p.opts, *p.secondary_opts] if is_option else ["ARGUMENT"]:
                subject = f"jshard {name} {spelling}"
                yield f"{subject} {'is a switch' if is_option and p.is_flag else 'takes a value'}"
                yield from [f"{subject} repeats"] * p.multiple
                yield from [subject + REQUIRED] * p.required
                yield from (f"{subject} accepts {x}" for x in choices)
    for name in BENCHMARKS_WITH_FLAGS:
        module = f"jshard.scripts.{name}"
        with mock.patch.dict("os.environ", COLUMNS="200"):
            sys.modules.pop(module, None)  # runpy warns of a module that is already imported.
            text = run("x --help", lambda m=module: runpy.run_module(m, run_name="__main__"))
        flags = re.findall(r"^[│ ]+(--[a-z][\w-]+)", text, re.MULTILINE)
        yield from (f"python -m {module} {flag}" for flag in flags)


def json_fields(path, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from json_fields(f"{path}.{key}", inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from json_fields(f"{path}[]", inner)
