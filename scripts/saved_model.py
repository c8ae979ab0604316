"""The weights that `generate` and `export` take: a preset's, a checkpoint's or a run's."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import jax
import optax
import psutil
from jax.sharding import Mesh
from typer import Option

import jshard
import jshard.models
from jshard import ShardingError
from jshard.data.chats.template import ChatTemplate, load_template
from jshard.data.tokens.tokenizer import Tokenizer, for_model, load_tokenizer
from jshard.models.hub.adapter_config import read_adapter_config
from jshard.models.layers.decoder import Decoder
from jshard.scripts.devices import attached_mesh
from jshard.scripts.flags import CpuDevices, JobFlags
from jshard.scripts.job import Job, make_job
from jshard.scripts.recipe import is_adapter_folder, make_recipe, tokenizer_of_adapter
from jshard.scripts.training import record
from jshard.step.batch import cast_floats
from jshard.utils.files.hub import find_file
from jshard.utils.log import log
from jshard.utils.text import format_bytes

_TOKEN_SUFFIXES, _TOKEN_FORMATS = {".npy", ".bin"}, ("npy", "uint")


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    model: Annotated[
        str | None,
        Option(
            help="A hub name, a folder, the --out of jshard train, or a preset. Default: the "
            f"adapter's base, or {JobFlags.model}."
        ),
    ] = None
    step: Annotated[
        int | None, Option(min=0, help="Which of a run's checkpoints. Default: the newest.")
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


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """Where weights are to be had, and their layout. Nothing is read until `read`."""

    name: str
    flags: ModelFlags
    job: Job
    tokenizer: str | None  # None if it is the checkpoint's own, or is not known
    run: dict[str, Any] | None = None  # its record

    @property
    def source(self) -> str | None:
        return None if self.job.is_preset else self.job.flags.model

    def load_tokenizer(self) -> Tokenizer | None:
        own = self.source if self.source and find_file(self.source, "tokenizer.json") else None
        return load_tokenizer(source) if (source := self.tokenizer or own) else None

    def given_template(self, tokenizer: Tokenizer | None) -> ChatTemplate | None:
        """That of --chat-template, here or in training."""
        trained = self.run and self.run.get("notes", {}).get("chat_template")
        if not (trained or self.flags.chat_template):
            return None
        if tokenizer is None:
            raise ShardingError("A chat template needs a tokenizer. Name one with --tokenizer.")
        if self.flags.chat_template:
            return load_template(tokenizer, self.flags.chat_template)
        sources: Any = trained if isinstance(trained, dict) else {"default": trained}
        return ChatTemplate(self.name, sources, tokenizer)

    def ends(self, tokenizer: Tokenizer | None) -> list[int]:
        """The tokens that the run put after each document or answer."""
        if self.run is None:
            return []
        if (ends := self.run.get("notes", {}).get("ends")) is not None:
            return list(ends)
        end = self.run["flags"].get("end-of-text")
        if end is None and tokenizer and not _read_tokens(self.run):
            end = for_model(tokenizer, self.job.config.vocabulary).end_of_text
        return [] if end is None else [end]

    def read(self, dtype: Any) -> Decoder:
        """A run's weights keep their own dtypes."""
        job, plan = self.job, self.job.plan
        self._check_memory(4 if self.run else dtype.itemsize)
        if self.run:
            from jshard import checkpoints  # Orbax is slow to import.

            like = jshard.abstract_state(job.create, optax.identity(), plan).replace(opt_state=None)
            restored = checkpoints.load(
                Path(self.name).expanduser() / record.CHECKPOINTS,
                like,
                step=self.flags.step,
                frozen=lambda: job.initial_state(optax.identity()).params,
            )
            log(f"Read the weights of step {restored.step}.")
            return restored.state.params
        if job.is_preset:
            log(f"{job.flags.model} is a preset, so its weights are random.")
            return jax.jit(lambda: cast_floats(job.create(), dtype), out_shardings=plan.shardings)()
        return job.recipe.load(plan, dtype)

    def _check_memory(self, itemsize: int) -> None:
        """Simulated devices share the host's memory, and past that the system kills the process."""
        plan = self.job.plan
        shard = sum(p.stored_bytes(plan.axes) // p.dtype.itemsize for p in plan.placements)
        needed = shard * itemsize * plan.mesh.size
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
    mesh, out = _mesh(flags, axis), Path(name).expanduser()
    layout |= {"mesh": flags.mesh or "", "rules": flags.rules, "settings": flags.settings}
    if name not in jshard.models.PRESETS and (out / record.CHECKPOINTS).is_dir():
        return _find_run(name, flags, adapter, layout, mesh)
    if flags.step is not None or flags.base:
        raise ShardingError(f"--step and --base are for a run, and {name} is not one.")
    job = make_job(JobFlags(model=name, layers=flags.layers, adapter=adapter, **layout), mesh)
    default = tokenizer_of_adapter(adapter) or ("bytes" if job.is_preset else None)
    return SavedModel(name, flags, job, flags.tokenizer or default)


def _base_of(adapter: str) -> str:
    if base := read_adapter_config(adapter).base:
        return base
    raise ShardingError(f"{adapter} does not name its base. Give --adapter with that as --model.")


def _find_run(
    name: str, flags: ModelFlags, adapter: str | None, layout: dict[str, Any], mesh: Mesh
) -> SavedModel:
    out = Path(name).expanduser()
    saved = record.read_record(out)
    if saved is None:
        raise ShardingError(f"The run in {out} has no checkpoint yet.")
    record.use_its_revisions(saved)
    table = {flag.replace("-", "_"): value for flag, value in saved["flags"].items()}
    identity = saved["identity"]["model"]
    if flags.layers not in (None, identity["layers"]):
        raise ShardingError("--layers cuts only a preset. Leave it out for a run.")
    layout |= {"model": flags.base or table["model"], "layers": table.get("layers")}
    layout["grow_vocabulary"] = table.get("grow_vocabulary", False)
    layout["extend_context"] = table.get("extend_context")
    lora = identity.get("LoRA") or {}
    if "adapter" in lora:  # A stack pads its layers' adapters to one rank, so it must stay one.
        layout |= {"adapter": adapter or table["adapter"], "scan": table.get("scan", False)}
    elif adapter:
        raise ShardingError(
            f"The run in {out} did not begin from an adapter. Export it, and put {adapter} on that."
        )
    elif lora:
        layout |= {"lora": lora["targets"], "lora_rank": lora["rank"], "lora_alpha": lora["alpha"]}
    frozen = lora.get("dtype")  # The base is held in the dtype that the run computed in.
    layout["dtype"] = layout.get("dtype") or frozen
    job_flags = JobFlags(**layout)
    try:
        recipe = make_recipe(job_flags, "float32", begun=identity)
        job = make_job(job_flags, mesh, recipe=recipe)
    except ShardingError as error:
        hint = " If the checkpoint that the run began from has been moved, give it as --base."
        hint *= table["model"] not in jshard.models.PRESETS
        hint += " Give an adapter that has been moved as --adapter." * ("adapter" in lora)
        raise ShardingError(f"{error}{hint}") from error
    here = {**record.architecture(job.config), "LoRA": job.recipe.lora_identity()}
    record.require_same_run(out, {"model": here})
    default = "bytes" if job.is_preset and not _read_tokens(saved) else None
    tokenizer = flags.tokenizer or table.get("tokenizer")
    if tokenizer == table["model"] and flags.base:
        tokenizer = None
    tokenizer = tokenizer or tokenizer_of_adapter(job.flags.adapter) or default
    return SavedModel(name, flags, job, tokenizer, saved)


def _read_tokens(run: dict[str, Any]) -> bool:
    """Whether its data were tokens, which need not have come from any tokenizer that it names."""
    flags = run["flags"]
    if "data-format" in flags:
        return str(flags["data-format"]).startswith(_TOKEN_FORMATS)
    return any(_TOKEN_SUFFIXES & set(Path(path).suffixes) for path in flags.get("data", ()))


def _mesh(flags: ModelFlags, axis: str) -> Mesh:
    mesh = attached_mesh(JobFlags(mesh=flags.mesh or f"{axis}=-1", cpu_devices=flags.cpu_devices))
    is_asked_for = flags.mesh or flags.cpu_devices
    return mesh if is_asked_for or jax.default_backend() != "cpu" else jshard.make_mesh()
