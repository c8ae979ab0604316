"""`jshard export`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import jax.numpy as jnp
from typer import Argument, Option

import jshard.models
from jshard import ShardingError
from jshard.models.hub.exporting import require_empty
from jshard.models.hub.stored import narrowest_dtype
from jshard.scripts.flags import AsJson, Dtype
from jshard.scripts.launching import rank_or_launch
from jshard.scripts.saved_model import ModelFlags, SavedModel, find_model
from jshard.scripts.training.flags import HostFlags
from jshard.scripts.training.hosts import joined
from jshard.utils import processes
from jshard.utils.log import log
from jshard.utils.text import format_bytes, printable


@dataclasses.dataclass(frozen=True)
class ExportFlags:
    out: Annotated[Path | None, Option(help="A new or empty folder.")] = None
    dtype: Annotated[
        Dtype | None, Option(help="Of the files. Default: whichever rounds nothing.")
    ] = None
    zero: Annotated[int, Option(min=0, max=3, help="The stage to hold the weights at.")] = 3


def export_command(
    flags: ModelFlags,
    output: ExportFlags,
    hosts: HostFlags,
    as_json: AsJson = False,
    run: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")] = None,
) -> None:
    """Write a run's or a checkpoint's weights, with the tokenizer, for transformers to load."""
    if output.out is None:
        raise ShardingError("There is nowhere to write. Name a new folder with --out.")
    require_empty(output.out.expanduser())
    with joined(rank_or_launch(hosts, simulated=bool(flags.cpu_devices)), hosts.peer_timeout):
        flags = dataclasses.replace(flags, model=run or flags.model)
        folder = _export(find_model(flags, axis="data", zero=output.zero), output.out, output.dtype)
    if not processes.is_first():
        return
    sizes = {path.name: path.stat().st_size for path in sorted(folder.iterdir())}
    if not any(name.startswith(("tokenizer", "vocab")) for name in sizes):
        log("No tokenizer is known for this model. Name one with --tokenizer.")
    if as_json:
        print(json.dumps({"out": str(folder), "files": sizes}))
    else:
        print(printable(f"Wrote {format_bytes(sum(sizes.values()))} to {folder}."))


def _export(saved: SavedModel, out: Path, dtype: str | None) -> Path:
    held = jnp.float32
    if saved.source and not saved.checkpoints:
        held = narrowest_dtype(saved.source, saved.job.config)
    model = saved.read(jnp.dtype(held))
    return jshard.models.export(
        model, out, dtype=dtype, source=saved.source, tokenizer=saved.tokenizer
    )
