"""`jshard train`."""

import dataclasses
import functools
import json
import logging
import signal
import sys
import traceback
from typing import Annotated, Any

import typer

from jshard import ShardingError
from jshard.models import finetune
from jshard.models.finetuning.config_file import ConfigFile
from jshard.models.finetuning.flags import AsJson, JobFlags
from jshard.models.finetuning.parsing import as_keywords
from jshard.models.finetuning.train_flags import TrainFlags
from jshard.scripts.launching import HostFlags, joined, rank_or_launch
from jshard.utils.runtime import processes
from jshard.utils.text import printable

# What a shell leaves after --data when it expands a glob.
MoreData = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="MORE-DATA")]


def train_command(
    flags: JobFlags,
    run: TrainFlags,
    as_json: AsJson = False,
    hosts: HostFlags = HostFlags(),  # noqa: B008 (it is frozen)
    config: ConfigFile = None,
    more_data: MoreData = None,
) -> None:
    """Train or fine-tune a model, on one host or many. Run it again to resume."""
    if more_data and (not run.data or run.validation_data):
        raise ShardingError(f"{more_data[0]} follows no flag. If a glob gave it, quote the glob.")
    run = dataclasses.replace(run, data=[*(run.data or ()), *(more_data or ())])
    if run.preview:
        found = finetune(**as_keywords(flags, run))
        if as_json:
            print(json.dumps(found))
        else:
            _print_examples(found["examples"], flags.seq)
        return

    def end(summary: dict[str, Any]) -> None:
        if processes.is_first():
            print(json.dumps(summary) if as_json else _in_words(summary, run))
        if summary["stopped_by"]:
            sys.exit(128 + signal.Signals[summary["stopped_by"]])

    if run.out:
        _quieten_orbax()
    with joined(rank_or_launch(hosts, simulated=bool(flags.cpu_devices)), hosts.peer_timeout):
        finetune(on_end=end, **as_keywords(flags, run))


@functools.cache
def _quieten_orbax() -> None:
    """It logs a traceback of each failure that it then raises."""
    import orbax.checkpoint  # noqa: F401 (Its import sets up the logger.)

    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # After a failure Orbax closes its event loop, and TensorStore's other transfers still call it.
    # Only this hook sees those errors.
    report = sys.unraisablehook
    sys.unraisablehook = lambda x: None if _is_in_orbax(x.exc_traceback) else report(x)


def _is_in_orbax(trace: Any) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(trace))
    return any(module.startswith(("orbax.", "asyncio.")) for module in modules)


def _print_examples(examples: list[dict[str, Any]], seq: int | None) -> None:
    for example in examples:
        cut = f", cut from {example['length']:,}" if seq and example["length"] > seq else ""
        sizes = f"{len(example['tokens']):,} tokens{cut}; {sum(example['mask']):,} are targets"
        text = f"--- {example['place']}: {sizes}, between ⟦ and ⟧\n{example['text']}\n"
        text, encoding = "\n".join(map(printable, text.split("\n"))), sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding))


def _in_words(summary: dict[str, Any], run: TrainFlags) -> str:
    steps = summary["steps"]
    if summary["stopped_by"]:
        advice = " Run the same command to resume." if run.out and run.save_every != 0 else ""
        planned = summary["planned_steps"]
        return f"Stopped by {summary['stopped_by']} after step {steps} of {planned}.{advice}"
    what = "reward" if {"first_reward", "reward"} <= summary.keys() else "loss"
    first, last = (
        "unknown" if summary[name] is None else f"{summary[name]:.4f}"
        for name in (f"first_{what}", what)
    )
    return f"The {what} went from {first} to {last} in {steps} steps."
