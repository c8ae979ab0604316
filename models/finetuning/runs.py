"""A run's folder as a model: to load, to export, or to begin another run from."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh

import jshard
from jshard import ShardingError
from jshard.data.tokens.tokenizer import Tokenizer, for_model, load_tokenizer
from jshard.models.creation import create, rules
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.recipe import (
    Recipe,
    Start,
    make_recipe,
    preset_or_checkpoint,
    tokenizer_of_adapter,
)
from jshard.models.hub.loading import load_checkpoint
from jshard.models.layers.config import Config
from jshard.models.layers.decoder import Decoder, Origin
from jshard.models.layers.description import from_json
from jshard.models.layers.linear import Adapter, Buffer, Frozen
from jshard.models.lora import adapter_of_rows, merged, owner_of
from jshard.models.quantizing import quantize
from jshard.models.registry import PRESETS, find_family
from jshard.models.vocabulary import grow_vocabulary
from jshard.sharding.plan.planner import float_dtype
from jshard.trainer import Description, record
from jshard.trainer.reporting.logs import read_rows, validation_losses
from jshard.utils.current_mesh import no_mesh
from jshard.utils.files import hub
from jshard.utils.files.disk import as_path
from jshard.utils.log import log
from jshard.utils.runtime.dispatch import paced
from jshard.utils.trees import is_variable

COMMAND = Description(maker="jshard train", flags={})
_TOKEN_SUFFIXES, _TOKEN_FORMATS = {".npy", ".bin"}, ("npy", "uint")


@no_mesh()
def load(
    source: hub.Source,
    *,
    dtype: Any = "float32",
    mesh: Mesh | None = None,
    plan: jshard.Plan | None = None,
    scan: bool = False,
    quantize: str | None = None,
) -> Decoder:
    """The model in a folder of safetensors, with that name on the hub, or in a run's folder.

    Of a run it gives the newest weights, with any LoRA. With `mesh`, it is laid out by its family's
    rules and ZeRO 3; with `plan`, as that says. With `quantize`, "int8" or "int4", it is frozen and
    its layers' matrices are stored in that many bits, with any LoRA merged first.
    """
    if not is_run(source):
        return load_checkpoint(
            source, dtype=dtype, mesh=mesh, plan=plan, scan=scan, quantize=quantize
        )
    with jax.ensure_compile_time_eval():  # A caller may be tracing, as make_plan does.
        model = find_run(source).read_on(plan.mesh if plan else mesh)
        return _arranged(model, dtype, scan, plan, quantize)


def is_run(source: hub.Source) -> bool:
    return source not in PRESETS and (as_path(source) / record.CHECKPOINTS).is_dir()


def find_start(flags: JobFlags, notes: Mapping[str, Any] | None = None) -> Start:
    """`notes` are those of the run that is to begin from it, if that has begun."""
    if not is_run(flags.model):
        return preset_or_checkpoint(flags)
    if flags.from_scratch:
        raise ShardingError("--from-scratch takes a folder with a config.json, and not a run's.")
    if flags.layers:
        raise ShardingError("--layers cuts only a preset. Leave it out for a run.")
    run = find_run(flags.model)
    run = dataclasses.replace(run, step=(notes or {}).get("base_step", run.newest_step))
    return _FromRun(run.recipe.config, run.source, run)


@dataclasses.dataclass(frozen=True)
class StoredRun:
    folder: Path
    record: record.Record
    recipe: Recipe
    step: int | None = None  # by default the newest
    named_tokenizer: str | None = None  # if it is not the checkpoint's own

    @property
    def source(self) -> str | None:
        return self.recipe.start.checkpoint

    @property
    def newest_step(self) -> int:
        from jshard.checkpoints.manifest import list_steps  # Orbax is slow to import.

        return max(list_steps(self.folder / record.CHECKPOINTS), default=0)

    def tokenizer(self, named: str | None = None) -> Tokenizer | None:
        """With the chat template that the run was given. None if no tokenizer is known."""
        own = self.source if self.source and hub.find_file(self.source, "tokenizer.json") else None
        if not (source := named or self.named_tokenizer or own):
            return None
        given = self.record.get("notes", {}).get("chat_template")
        templates = {"default": given} if isinstance(given, str) else given
        return dataclasses.replace(load_tokenizer(source), templates=templates)

    def ends(self, tokenizer: Tokenizer | None) -> list[int]:
        """The tokens that it put after each document or answer."""
        if (ends := self.record.get("notes", {}).get("ends")) is not None:
            return list(ends)
        end = self.record["flags"].get("end-of-text")
        if end is None and tokenizer and self.record["flags"] and not _read_tokens(self.record):
            end = for_model(tokenizer, self.recipe.config.vocabulary).end_of_text
        return [] if end is None else [end]

    def read(self, plan: jshard.Plan) -> Decoder:
        """Its weights keep their own dtypes."""
        from jshard import checkpoints

        recipe, tx = self.recipe, optax.identity()
        like = jshard.abstract_state(recipe.create, tx, plan)
        shapes, structure = jax.tree.flatten(like.params)
        own = [x.dtype for x in jax.tree.leaves(jax.eval_shape(recipe.create))]
        narrow = self.record["identity"].get("optimizer", {}).get("--state-dtype")
        stored = [narrow if narrow and i in plan.trained else x for i, x in enumerate(own)]
        params = jax.tree.unflatten(
            structure, [x.update(dtype=y) for x, y in zip(shapes, stored, strict=True)]
        )
        restored = checkpoints.load(
            self.folder / record.CHECKPOINTS,
            like.replace(params=params, opt_state=None),
            step=self.step,
            frozen=lambda: jshard.init_state(recipe.first_params(plan), tx, plan).params,
        )
        log(f"Read the weights of step {restored.step}.")
        pairs = zip(jax.tree.leaves(restored.state.params), own, strict=True)
        model = jax.tree.unflatten(
            structure, [x if x.dtype == y else paced(x.astype(y)) for x, y in pairs]
        )
        source = self.source and hub.absolute(self.source)
        model.origin = Origin(source, seed=recipe.seed, is_from_scratch=recipe.start.is_random)
        return model

    def read_on(self, mesh: Mesh | AbstractMesh | None) -> Decoder:
        """By its family's rules, and knowing its tokenizer."""
        create, tokenizer = self.recipe.create, self.tokenizer()
        model = self.read(jshard.make_plan(create, mesh or jshard.make_mesh(), rules(create)))
        ends = tuple(self.ends(tokenizer))
        model.origin = dataclasses.replace(model.origin, tokenizer=tokenizer, ends=ends)
        return model


def find_run(
    folder: hub.Source, *, base: str | None = None, adapter: str | None = None
) -> StoredRun:
    """`base` and `adapter` are what it began from, if those have been moved."""
    out = as_path(folder)
    saved = record.read_record(out, COMMAND)
    if saved is None:
        raise ShardingError(f"The run in {out} has no checkpoint yet.")
    notes, table = saved.get("notes", {}), saved["flags"]
    use_its_revisions(saved)
    lora = saved["identity"]["model"].get("LoRA") or {}
    if adapter and "adapter" not in lora:
        raise ShardingError(
            f"The run in {out} did not begin from an adapter. Export it, and put {adapter} on that."
        )
    if notes.get("model"):
        return StoredRun(out, saved, _described(notes["model"], base), None, notes.get("tokenizer"))
    if record.maker_of(saved) != COMMAND.maker:
        raise ShardingError(
            f"The run in {out} was made by {record.maker_of(saved)}, and does not describe one of "
            "jshard's models. Read its weights with jshard.checkpoints.load, or if it is one, take "
            "another step of it first."
        )
    recipe = _from_flags(saved, base, adapter)
    record.require_same_run(
        out, dataclasses.replace(COMMAND, identity={"model": recipe.identity()})
    )
    named = None if base and table.get("tokenizer") == table["model"] else table.get("tokenizer")
    default = "bytes" if recipe.start.tokenizer() == "bytes" and not _read_tokens(saved) else None
    named = named or tokenizer_of_adapter(recipe.flags.adapter) or default
    return StoredRun(out, saved, recipe, None, named)


def step_named(folder: hub.Source, name: str | None) -> int | None:
    """From a flag: a kept step's number, or "best" for that with the lowest validation loss."""
    from jshard.checkpoints.manifest import list_steps

    if name is None or re.fullmatch("[0-9]{1,10}", name):
        return None if name is None else int(name)
    if name != "best":
        raise ShardingError(f"A step is a number or best, and not {name!r}.")
    out = as_path(folder)
    kept = list_steps(out / record.CHECKPOINTS)
    each = (validation_losses(row).items() for row, _ in read_rows(out))
    losses = {step: loss for own in each for step, loss in own if step in kept}
    if not losses:
        raise ShardingError(f"No checkpoint in {out} has a validation loss, so none is the best.")
    return min(losses, key=losses.__getitem__)


def use_its_revisions(saved: record.Record) -> None:
    """A model on the hub may have changed since the run began."""
    hub.PINNED.update(saved.get("notes", {}).get("revisions", {}))


def _from_flags(saved: record.Record, base: str | None, adapter: str | None) -> Recipe:
    table = {flag.replace("-", "_"): value for flag, value in saved["flags"].items()}
    identity = saved["identity"]["model"]
    own = {
        name: table[name]
        for name in ("layers", "grow_vocabulary", "extend_context", "quantize", "from_scratch")
        if name in table
    }
    lora = identity.get("LoRA") or {}
    if "adapter" in lora:  # A stack pads its layers' adapters to one rank, so it must stay one.
        own |= {"adapter": adapter or table["adapter"], "scan": table.get("scan", False)}
    elif lora:
        own |= {"lora": lora["targets"], "lora_rank": lora["rank"], "lora_alpha": lora["alpha"]}
    flags = JobFlags(model=base or table["model"], dtype=lora.get("dtype"), **own)
    try:
        recipe = make_recipe(flags, "float32", preset_or_checkpoint(flags), begun=identity)
        recipe.config  # noqa: B018 (It reads the adapter.)
    except ShardingError as error:
        hints = []
        if table["model"] not in PRESETS:
            hints.append(
                "If the checkpoint that the run began from has been moved, give it as --base."
            )
        if "adapter" in lora:
            hints.append("Give an adapter that has been moved as --adapter.")
        raise ShardingError(" ".join([str(error), *hints])) from error
    return recipe


def _read_tokens(run: record.Record) -> bool:
    """Whether its data were tokens, which need not have come from any tokenizer that it names."""
    flags = run["flags"]
    if "data-format" in flags:
        return str(flags["data-format"]).startswith(_TOKEN_FORMATS)
    return any(_TOKEN_SUFFIXES & set(Path(path).suffixes) for path in flags.get("data", ()))


def _described(model: Mapping[str, Any], base: str | None) -> Recipe:
    config = from_json(find_family(model["config"]["model_type"]).config, model["config"])
    start = Start(config, base or model["source"])
    form = {"scan": model["scan"], "quantize": model.get("quantize")}
    flags = JobFlags(model=start.checkpoint or config.model_type, **form)
    frozen = model["dtypes"].get(next(iter(model["frozen"]), None), "float32")
    return _Described(flags, start, config.vocabulary, frozen, model["seed"], model)


class _Described(Recipe):
    """`begun` is what `describe_model` said of it."""

    @property
    def has_lora(self) -> bool:
        return bool(self.begun and self.begun["adapters"])

    @functools.cached_property
    def config(self) -> Config:
        return self.base

    def create(self) -> Decoder:
        model = create(self.base, seed=self.seed, scan=self.flags.scan)
        return self._adapted(self._quantized(model, self.dtype), None)

    def load(self, plan: jshard.Plan, dtype: Any) -> Decoder:
        model = self.start.load(dtype=dtype, mesh=plan.mesh, **self._form)
        if self.vocabulary > model.config.vocabulary:
            model = grow_vocabulary(model, self.vocabulary)
        model.config = self.config
        return self._adapted(model, dtype)

    def _adapted(self, model: Decoder, dtype: Any) -> Decoder:
        described: Any = self.begun
        frozen = set(described["frozen"])
        for path, own in described["adapters"].items():
            is_stacked = self.flags.scan and path.startswith("layers/")
            factors = jnp.zeros(own["a"]), jnp.zeros(own["b"])
            adapter = Adapter(
                *factors, own["scale"], stacked=is_stacked, dropout=own.get("dropout", 0.0)
            )
            if own["tokens"]:
                table = "embed/embedding" if path.startswith("embed/") else "lm_head/kernel"
                adapter = adapter_of_rows(model, own["tokens"], table, None)
            owner_of(model, path).lora = adapter

        def convert(keys: Any, variable: nnx.Variable[Any]) -> nnx.Variable[Any]:
            path = jax.tree_util.keystr(keys, simple=True, separator="/")
            value = paced(variable.get_raw_value().astype(described["dtypes"].get(path, "f4")))
            kind = nnx.Param if isinstance(variable, Frozen) else type(variable)
            return (Frozen if path in frozen else kind)(value, **variable.get_metadata())

        return jax.tree.map_with_path(convert, model, is_leaf=is_variable)


@dataclasses.dataclass(frozen=True)
class _FromRun(Start):
    """One step of another run, with any LoRA merged. That run may go on, and delete the step."""

    run: StoredRun

    @property
    def is_random(self) -> bool:
        return False

    @property
    def lasts(self) -> bool:
        return False

    @property
    def notes(self) -> dict[str, Any]:
        return {"base_step": self.run.step}

    def tokenizer(self) -> Any:
        return self.run.tokenizer() or super().tokenizer()

    def load(self, **options: Any) -> Decoder:
        mesh = options["plan"].mesh if "plan" in options else options["mesh"]
        model = merged(self.run.read_on(mesh))
        return _arranged(model, options["dtype"], options["scan"], None, options["quantize"])

    def identity(self) -> str:
        return f"step {self.run.step} of {record.digest_of(self.run.record)}"


def _arranged(
    model: Decoder, dtype: Any, scan: bool, plan: jshard.Plan | None, bits: str | None
) -> Decoder:
    dtype = float_dtype("dtype", "float32" if dtype is None else dtype)

    def cast(variable: nnx.Variable[Any]) -> nnx.Variable[Any]:
        is_kept = isinstance(variable, Buffer) or jnp.issubdtype(variable.dtype, jnp.integer)
        return jax.tree.map(lambda x: x if is_kept else paced(x.astype(dtype)), variable)

    model = quantize(merged(model), bits, dtype=dtype) if bits else model
    model = jax.tree.map(cast, model, is_leaf=is_variable).restacked(scan)
    if plan is None:
        return model
    pairs = zip(plan.flatten(model), jax.tree.leaves(plan.shardings), strict=True)
    return jax.tree.unflatten(jax.tree.structure(model), [paced(jax.device_put(*x)) for x in pairs])
