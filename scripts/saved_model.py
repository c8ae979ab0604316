"""The weights that `generate` and `export` take: a preset's, a checkpoint's or a run's."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
import psutil
from jax.sharding import Mesh
from typer import Option

import jshard
import jshard.models
from jshard import ShardingError
from jshard.models.decoder import Decoder
from jshard.scripts.devices import attached_mesh
from jshard.scripts.flags import JobFlags
from jshard.scripts.job import Job, make_job
from jshard.scripts.training import record
from jshard.training.batch import cast_floats
from jshard.utils.log import log
from jshard.utils.text import format_bytes

_TOKEN_FILES = (".npy", ".bin")


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    model: Annotated[
        str, Option(help="A hub name, a folder, the --out of jshard train, or a preset.")
    ] = "llama-tiny"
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
    mesh: Annotated[
        str | None, Option(help="Sizes of replica, data and model. Default: all the GPUs.")
    ] = None
    rules: Annotated[Path | None, Option(help="A TOML file of overrides.")] = None
    settings: Annotated[
        list[str] | None, Option("--set", metavar="PATTERN=SPEC", help="An override.")
    ] = None
    cpu_devices: Annotated[
        int | None, Option(min=1, max=1024, help="Run on this many simulated devices.")
    ] = None


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """Where weights are to be had, and their layout. Nothing is read until `read`."""

    job: Job
    tokenizer: str | None  # None if it is the checkpoint's own, or is not known
    checkpoints: Path | None  # of a run
    step: int | None

    @property
    def source(self) -> str | None:
        return None if self.job.is_preset else self.job.flags.model

    def read(self, dtype: Any) -> Decoder:
        """A run's weights keep their own dtypes."""
        job, plan = self.job, self.job.plan
        self._check_memory(4 if self.checkpoints else dtype.itemsize)
        if self.checkpoints:
            from jshard import checkpoints  # Orbax is slow to import.

            like = jshard.abstract_state(job.create, optax.identity(), plan).replace(opt_state=None)
            restored = checkpoints.load(self.checkpoints, like, step=self.step)
            log(f"Read the weights of step {restored.step}.")
            return restored.state.params
        if job.is_preset:
            log(f"{job.flags.model} is a preset, so its weights are random.")
            return jax.jit(lambda: cast_floats(job.create(), dtype), out_shardings=plan.shardings)()
        return jshard.models.load(job.flags.model, dtype=dtype, plan=plan)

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


def find_model(flags: ModelFlags, *, axis: str, **layout: Any) -> SavedModel:
    """With no --mesh, all the GPUs go on `axis`. `layout` is more of JobFlags."""
    mesh, out = _mesh(flags, axis), Path(flags.model).expanduser()
    is_run = flags.model not in jshard.models.PRESETS and (out / record.CHECKPOINTS).is_dir()
    layout |= {"mesh": flags.mesh or "", "rules": flags.rules, "settings": flags.settings}
    if not is_run:
        if flags.step is not None or flags.base:
            raise ShardingError(f"--step and --base are for a run, and {flags.model} is not one.")
        job = make_job(JobFlags(model=flags.model, layers=flags.layers, **layout), mesh)
        return SavedModel(job, flags.tokenizer or ("bytes" if job.is_preset else None), None, None)

    saved = record.read_record(out)
    if saved is None:
        raise ShardingError(f"The run in {out} has no checkpoint yet.")
    table = {name.replace("-", "_"): value for name, value in saved["flags"].items()}
    layout |= {"model": flags.base or table["model"], "layers": table.get("layers")}
    asked = layout.get("dtype")
    if lora := saved["identity"]["model"].get("LoRA"):  # Its base is stored in its compute dtype.
        layout |= {
            "lora": lora["targets"],
            "lora_rank": lora["rank"],
            "lora_alpha": lora["alpha"],
            "dtype": lora["dtype"],
        }
    try:
        job = make_job(JobFlags(**layout), mesh)
    except ShardingError as error:
        hint = " If the checkpoint that the run began from has been moved, give it as --base."
        raise ShardingError(
            f"{error}{hint * (table['model'] not in jshard.models.PRESETS)}"
        ) from error
    record.require_same_run(out, {"model": record.architecture(job.config)})
    if asked:
        job = dataclasses.replace(
            job, plan=dataclasses.replace(job.plan, compute_dtype=jnp.dtype(asked))
        )
    were_tokens = any(str(path).endswith(_TOKEN_FILES) for path in table.get("data", ()))
    default = "bytes" if job.is_preset and not were_tokens else None
    tokenizer = flags.tokenizer or table.get("tokenizer") or default
    return SavedModel(job, tokenizer, out / record.CHECKPOINTS, flags.step)


def _mesh(flags: ModelFlags, axis: str) -> Mesh:
    mesh = attached_mesh(JobFlags(mesh=flags.mesh or f"{axis}=-1", cpu_devices=flags.cpu_devices))
    is_asked_for = flags.mesh or flags.cpu_devices
    return mesh if is_asked_for or jax.default_backend() != "cpu" else jshard.make_mesh()
