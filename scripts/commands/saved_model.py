"""The weights that `generate` and `export` take: a preset's, a checkpoint's or a run's."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import jax
import psutil
from jax.sharding import Mesh
from typer import Option

import jshard
import jshard.models
from jshard import ShardingError
from jshard.data.chats.template import ChatTemplate, load_template
from jshard.data.tokens.tokenizer import Tokenizer, load_tokenizer
from jshard.models.finetuning.devices import attached_mesh
from jshard.models.finetuning.flags import CpuDevices, JobFlags, Quantize
from jshard.models.finetuning.job import Job, make_job
from jshard.models.finetuning.recipe import is_adapter_folder, tokenizer_of_adapter
from jshard.models.finetuning.runs import StoredRun, find_run, is_run, step_named
from jshard.models.hub.adapter_config import read_adapter_config
from jshard.models.layers.decoder import Decoder
from jshard.step.batch import cast_floats
from jshard.utils.files.hub import find_file
from jshard.utils.log import log
from jshard.utils.text import format_bytes


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    model: Annotated[
        str | None,
        Option(
            help="A hub name, a folder, a run's folder, or a preset. Default: the "
            f"adapter's base, or {JobFlags.model}."
        ),
    ] = None
    step: Annotated[
        str | None,
        Option(metavar="N|best", help="Which of a run's checkpoints. Default: the newest."),
    ] = None
    base: Annotated[
        str | None, Option(help="The checkpoint that a run began from, if it has been moved.")
    ] = None
    layers: Annotated[int | None, Option(min=1, help="Cut a preset to this depth.")] = None
    tokenizer: Annotated[
        str | None,
        Option(help="bytes, a tokenizer.json, a folder or a hub name. Default: the model's own."),
    ] = None
    chat_template: Annotated[
        str | None,
        Option(
            help="A Jinja file, or a model that has one. Default: the run's or the tokenizer's."
        ),
    ] = None
    mesh: Annotated[
        str | None, Option(help="Sizes of replica, data, expert, model. Default: all the GPUs.")
    ] = None
    rules: Annotated[Path | None, Option(help="A TOML file of overrides.")] = None
    settings: Annotated[
        list[str] | None, Option("--set", metavar="PATTERN=SPEC", help="An override.")
    ] = None
    cpu_devices: CpuDevices = None
    quantize: Quantize = None


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """Where weights are to be had, and their layout. Nothing is read until `read`."""

    name: str
    flags: ModelFlags
    job: Job
    tokenizer: str | None  # None if it is the checkpoint's own, or is not known
    run: StoredRun | None = None

    @property
    def source(self) -> str | None:
        return self.job.recipe.start.checkpoint

    def load_tokenizer(self) -> Tokenizer | None:
        if self.run:
            return self.run.tokenizer(self.tokenizer)
        own = self.source if self.source and find_file(self.source, "tokenizer.json") else None
        return load_tokenizer(source) if (source := self.tokenizer or own) else None

    def given_template(self, tokenizer: Tokenizer | None) -> ChatTemplate | None:
        """That of --chat-template, here or in training."""
        if not (self.flags.chat_template or (tokenizer and tokenizer.templates)):
            return None
        if tokenizer is None:
            raise ShardingError("A chat template needs a tokenizer. Name one with --tokenizer.")
        return load_template(tokenizer, self.flags.chat_template)

    def ends(self, tokenizer: Tokenizer | None) -> list[int]:
        return self.run.ends(tokenizer) if self.run else []

    def read(self, dtype: Any) -> Decoder:
        """A run's weights keep their own dtypes."""
        job, plan = self.job, self.job.plan
        self._check_memory(4 if self.run else dtype.itemsize)
        if self.run:
            return self.run.read(plan)
        if job.is_preset:
            log(f"{job.flags.model} is a preset, so its weights are random.")
            return jax.jit(lambda: cast_floats(job.create(), dtype), out_shardings=plan.shardings)()
        return job.recipe.load(plan, dtype)

    def _check_memory(self, itemsize: int) -> None:
        """Simulated devices share the host's memory, and past that the system kills the process."""
        plan = self.job.plan
        needed = plan.mesh.size * sum(
            p.stored_bytes(plan.axes) * (itemsize / p.dtype.itemsize if p.dtype.itemsize > 1 else 1)
            for p in plan.placements
        )
        if plan.axes.device.platform == "cpu" and needed > psutil.virtual_memory().total:
            raise ShardingError(
                f"The weights of {self.job.flags.model} take {format_bytes(needed)}, more than "
                "this machine's memory. Use GPUs, or cut a preset with --layers."
            )


def find_model(flags: ModelFlags, *, axis: str, adapter: str | None, **layout: Any) -> SavedModel:
    """With no --mesh, all the GPUs go on `axis`. `layout` is more of JobFlags."""
    name = flags.model
    if name and not adapter and is_adapter_folder(name):
        name, adapter = flags.base, name
        flags = dataclasses.replace(flags, base=None)
    name = name or (_base_of(adapter) if adapter else JobFlags.model)
    mesh = _mesh(flags, axis)
    layout |= {"mesh": flags.mesh or "", "rules": flags.rules, "settings": flags.settings}
    if is_run(name):
        run = find_run(name, base=flags.base, adapter=adapter)
        run = dataclasses.replace(run, step=step_named(name, flags.step))
        if flags.layers not in (None, run.recipe.config.layers):
            raise ShardingError("--layers cuts only a preset. Leave it out for a run.")
        if flags.quantize not in (None, run.recipe.flags.quantize):
            raise ShardingError("A run keeps its own weights. Export it, and give that --quantize.")
        if layout.get("scan") and not run.recipe.flags.scan:
            raise ShardingError("A run's layers are read as it holds them. Leave out --scan.")
        layout["dtype"] = layout.get("dtype") or run.recipe.flags.dtype
        job = make_job(dataclasses.replace(run.recipe.flags, **layout), mesh, recipe=run.recipe)
        return SavedModel(name, flags, job, flags.tokenizer, run)
    if flags.step is not None or flags.base:
        raise ShardingError(f"--step and --base are for a run, and {name} is not one.")
    layout |= {"layers": flags.layers, "adapter": adapter, "quantize": flags.quantize}
    job = make_job(JobFlags(model=name, **layout), mesh)
    default = tokenizer_of_adapter(adapter) or ("bytes" if job.is_preset else None)
    return SavedModel(name, flags, job, flags.tokenizer or default)


def _base_of(adapter: str) -> str:
    if base := read_adapter_config(adapter).base:
        return base
    raise ShardingError(f"{adapter} does not name its base. Give --adapter with that as --model.")


def _mesh(flags: ModelFlags, axis: str) -> Mesh:
    mesh = attached_mesh(JobFlags(mesh=flags.mesh or f"{axis}=-1", cpu_devices=flags.cpu_devices))
    is_asked_for = flags.mesh or flags.cpu_devices
    return mesh if is_asked_for or jax.default_backend() != "cpu" else jshard.make_mesh()
