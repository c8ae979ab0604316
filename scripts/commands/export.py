"""`jshard export`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import jax.numpy as jnp
from typer import Argument, Option

import jshard.models
from jshard import ShardingError
from jshard.models.finetuning.flags import AsJson, Dtype
from jshard.models.finetuning.recipe import is_adapter_folder
from jshard.models.hub.exporting import require_empty
from jshard.models.hub.stored import narrowest_dtype
from jshard.scripts.commands.saved_model import ModelFlags, SavedModel, find_model
from jshard.scripts.launching import HostFlags, joined, rank_or_launch
from jshard.utils.files.disk import as_path
from jshard.utils.log import log
from jshard.utils.runtime import processes
from jshard.utils.text import format_bytes, printable


@dataclasses.dataclass(frozen=True)
class ExportFlags:
    out: Annotated[Path | None, Option(help="A new or empty folder.")] = None
    adapter: Annotated[
        bool,
        Option(
            "--adapter",
            help="Write only the LoRA, for PEFT. Followed by a folder that PEFT wrote, merge that "
            "into the model instead.",
        ),
    ] = False
    dtype: Annotated[
        Dtype | None, Option(help="Of the files. Default: whichever rounds nothing.")
    ] = None
    zero: Annotated[int, Option(min=0, max=3, help="The stage to hold the weights at.")] = 3


def export_command(
    flags: ModelFlags,
    output: ExportFlags,
    hosts: HostFlags,
    as_json: AsJson = False,
    named: Annotated[
        list[str] | None, Argument(metavar="[MODEL]", help="The same as --model.")
    ] = None,
) -> None:
    """Write a run's or a checkpoint's weights, with the tokenizer, for transformers to load."""
    if (out := output.out) is None:
        raise ShardingError("There is nowhere to write. Name a new folder with --out.")
    require_empty(as_path(out))
    model, merged = _model_and_adapter(flags.model, named or [], output.adapter)
    output = dataclasses.replace(output, adapter=output.adapter and not merged)
    with joined(rank_or_launch(hosts, simulated=bool(flags.cpu_devices)), hosts.peer_timeout):
        flags = dataclasses.replace(flags, model=model)
        saved = find_model(flags, axis="data", zero=output.zero, dtype="float32", adapter=merged)
        folder = _export(saved, output, out)
    if not processes.is_first():
        return
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in files}
    if not any(name.startswith(("tokenizer", "vocab")) for name in sizes):
        log("No tokenizer is known for this model. Name one with --tokenizer.")
    if as_json:
        print(json.dumps({"out": str(folder), "files": sizes}))
    else:
        print(printable(f"Wrote {format_bytes(sum(sizes.values()))} to {folder}."))


def _model_and_adapter(
    model: str | None, named: list[str], has_flag: bool
) -> tuple[str | None, str | None]:
    """The folder in `--adapter FOLDER` arrives as the last of the arguments that follow no flag."""
    if len(named) > 1 + has_flag or (has_flag and model and len(named) > 1):
        raise ShardingError(f"{named[-1]} follows no flag. Export one model at a time.")
    if has_flag and named and (model or len(named) == 2 or is_adapter_folder(named[0])):
        return model or (named[0] if len(named) == 2 else None), named[-1]
    return named[0] if named else model, None


def _export(saved: SavedModel, flags: ExportFlags, out: Path) -> Path:
    job, tokenizer = saved.job, saved.load_tokenizer()
    template = saved.given_template(tokenizer)
    if flags.adapter and not job.recipe.has_lora:
        raise ShardingError(
            f"{saved.name} has no LoRA, so there is no adapter to write. Drop --adapter, or follow "
            "it with the folder of one to merge."
        )
    if flags.adapter and job.is_preset:
        log(f"The base of this adapter is the random weights of {job.flags.model}.")
    held = jnp.float32
    if saved.source and not saved.run:
        held = narrowest_dtype(saved.source, job.recipe.base)
    model = saved.read(jnp.dtype(held))
    seq = saved.run.record["flags"].get("seq", 0) if saved.run else 0
    if seq > model.config.context:  # It has learned those positions too.
        model.config = dataclasses.replace(model.config, context=seq)
    return jshard.models.export(
        model,
        out,
        adapter=flags.adapter,
        dtype=flags.dtype,
        source=saved.source,
        tokenizer=tokenizer,
        chat_template=template,
        stop=saved.ends(tokenizer),
    )
