"""From shapes, a mesh and a table of rules to a Plan."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jshard.hardware.profiles import hardware_to_schedule_for
from jshard.sharding.abstract_params import abstract_params
from jshard.sharding.axes import BATCH_KEY, Axes
from jshard.sharding.context_method import check_method, describe_method
from jshard.sharding.layout import Placement
from jshard.sharding.offload import read_offload
from jshard.sharding.plan import Plan
from jshard.sharding.plan.notes import notes_on, warn_of_idle_table, warn_of_replicas
from jshard.sharding.plan.optimizer_layout import optimizer_bytes
from jshard.sharding.plan.stages import (
    check_pipeline,
    describe_pipeline,
    lightest_zero,
    stored_over_stages,
    warn_of_bubble,
)
from jshard.sharding.remat import check_remat
from jshard.sharding.rules import Rule, Table, read_table
from jshard.sharding.specs import as_used, expert_split, experts_dim, split_over_data, zero_axes
from jshard.utils.defaults import DefaultNumber, is_given
from jshard.utils.errors import ShardingError, nearest, require_count
from jshard.utils.partition_specs import axes_in, dims_of, spec_of
from jshard.utils.patterns import fold, matches
from jshard.utils.selection import Patterns, no_match, select
from jshard.utils.trees import Leaf, PyTree

DEFAULT_ZERO = DefaultNumber(3)
_FLOAT_DTYPES = ("float32", "bfloat16", "float16", "float64")
_NEVER_IN_FP8 = ("bias", "taps", "/scales", "lora/a", "lora/b", "router/kernel")


def make_plan(
    params: PyTree | Callable[[], PyTree],
    mesh: Mesh | AbstractMesh,
    rules: Table | None = None,
    overrides: Table | None = None,
    *,
    zero: int = DEFAULT_ZERO,
    microbatches: int = 1,
    compute_dtype: Any = None,
    reduce_dtype: Any = None,
    remat: str | None = None,
    overlap: bool = True,
    tx: optax.GradientTransformation | None = None,
    trainable: Patterns | None = None,
    stacked: Patterns | None = None,
    no_zero: Patterns = (),
    fp8: bool | Patterns = False,
    data_axis: str | None = None,
    model_axis: str | None = None,
    replica_axis: str | None = None,
    cast: Patterns | None = None,
    expert_axis: str | None = None,
    context_axis: str | None = None,
    context_method: str | None = None,
    stage_axis: str | None = None,
    virtual_stages: int = 1,
    offload: str | Sequence[str] | None = None,
    recognize: bool = True,
    state_dtype: Any = None,
) -> Plan:
    """Lay out `params` on `mesh`, from their shapes alone.

    Args:
      params: any pytree of arrays or shapes, or a function of no arguments that builds one.
      mesh: from `make_mesh`, or your own. An `AbstractMesh` will do for a plan that is only read.
      rules: path patterns to PartitionSpecs. An axis that does not divide is dropped, with a note.
      overrides: like `rules` and ahead of them, but each must match and must divide.
      zero: the ZeRO stage, 0 to 3. Stage 3 is FSDP. In a pipeline the default is the lowest of 1 to
        3 that memory allows.
      microbatches: how many parts of a batch to run one after another (gradient accumulation).
        They are also what fills a pipeline.
      compute_dtype: what trained weights, frozen copies of them and floating batch leaves are cast
        to. A leaf with one number for each example is not.
      reduce_dtype: what gradients are summed in across devices; by default, `compute_dtype`.
      remat: activation checkpointing, as what each layer saves for the backward pass: "none"
        (everything), "matmuls", "attention", "minimal" (both of those) or "full" (only each layer's
        input). With counts, as in "full:20,minimal", it differs by layer.
      overlap: False makes compute wait for each of ZeRO's collectives, for comparison.
      tx: an optimizer, only to count its state.
      trainable: patterns of the leaves to train, in place of what Flax says.
      stacked: patterns of leaves with a leading layer axis, beside those that Flax marks.
      no_zero: patterns of leaves that ZeRO leaves as they are used.
      fp8: patterns of the weights whose matmuls run in FP8. True is those of repeated layers.
      data_axis, model_axis, replica_axis, expert_axis, context_axis, stage_axis: your mesh's own
        names.
      context_method: how attention reaches across the `context` axis: "all-to-all" (Ulysses) or
        "all-gather". By default, whichever mix of the two the cost model prefers.
      cast: patterns of all the floating leaves that `compute_dtype` casts, such as "**" to cast
        a frozen model too. By default, the trainable ones.
      virtual_stages: how many chunks of layers each stage of a pipeline runs. More than 1 is the
        interleaved schedule.
      offload: "optimizer", "activations" or both, to keep those in host memory.
      recognize: False leaves a model's own layers, attention, head and experts as they are written.
      state_dtype: "bfloat16" stores the trained weights and the optimizer's moments in that, with
        stochastic rounding. It halves their memory, and adds a little noise to each update.
    """
    if isinstance(zero, bool) or zero not in (0, 1, 2, 3):
        raise ShardingError(f"zero={zero!r} is not a ZeRO stage. Choose 0, 1, 2 or 3.")
    require_count("microbatches", microbatches)
    check_remat(remat)
    compute_dtype = float_dtype("compute_dtype", compute_dtype)
    state_dtype = read_state_dtype(state_dtype)
    optional = {"expert": expert_axis, "context": context_axis, "stage": stage_axis}
    axes = Axes.of(mesh, replica=replica_axis, data=data_axis, model=model_axis, **optional)
    table = read_table(overrides, "override", axes) + read_table(rules, "rule", axes)
    if batch_rules := [rule for rule in table if rule.pattern == BATCH_KEY]:
        axes = axes.with_batch_over(axes_in(batch_rules[0].spec))
    weight_rules = [rule for rule in table if not rule.is_activation and rule not in batch_rules]
    activations = tuple(rule for rule in table if rule.is_activation)

    check_method(context_method, axes)
    abstract = abstract_params(params, axes)
    leaves = _mark(abstract.leaves, stacked, trainable)
    exempt = select("The no_zero= pattern", no_zero, leaves)
    quantized = _select_fp8(fp8, leaves)
    copies = _frozen_copies(leaves) if cast is None and compute_dtype is not None else set()
    casts = _select_cast(cast, leaves) | dict.fromkeys(copies, True)
    warn_of_idle_table(weight_rules, leaves)
    _check_activation_overrides(activations, abstract.activation_names)
    winners, notes = _match(weight_rules, leaves)
    for role in dict.fromkeys(rule.role for rule in activations if rule.role):
        notes += _match([rule for rule in activations if rule.role == role], leaves)[1]

    placements: dict[str, Placement] = {}
    for leaf in leaves:
        if leaf.tied_to:
            placements[leaf.path] = dataclasses.replace(
                placements[leaf.tied_to],
                path=leaf.path,
                source=f"tied to {leaf.tied_to}",
                tied_to=leaf.tied_to,
            )
            continue
        stage = 0 if leaf.path in exempt else zero
        placement = _place(leaf, winners.get(leaf.path), axes, stage, compute_dtype)
        placement = stored_in(state_dtype, placement)
        placement = stored_over_stages(placement, axes, by_layer=virtual_stages == 1)
        placements[leaf.path] = dataclasses.replace(
            placement,
            fp8=leaf.path in quantized,
            cast=casts.get(leaf.path),
            is_copy=leaf.path in copies,
        )

    plan = Plan(
        axes=axes,
        structure=abstract.structure,
        placements=tuple(placements.values()),
        activations=activations,
        zero=int(zero),
        microbatches=int(microbatches),
        compute_dtype=compute_dtype,
        reduce_dtype=float_dtype("reduce_dtype", reduce_dtype),
        remat=remat,
        overlap=overlap,
        context_method=context_method,
        statics=abstract.statics,
        virtual_stages=virtual_stages,
        offload=read_offload(offload, remat),
        recognize=bool(recognize),
        state_dtype=state_dtype,
    )
    check_pipeline(plan)
    if tx is not None:
        plan = dataclasses.replace(plan, optimizer_bytes=optimizer_bytes(tx, plan))
    if axes.stages and not is_given(zero):
        memory = hardware_to_schedule_for(axes.device).memory_bytes
        plan = dataclasses.replace(plan, zero=lightest_zero(plan, memory))
    notes += describe_method(axes, context_method, abstract.attention_heads)
    plan = dataclasses.replace(plan, notes=(*notes, *notes_on(plan), *describe_pipeline(plan)))
    warn_of_replicas(plan, exempt)
    warn_of_bubble(plan)
    return plan


def float_dtype(name: str, dtype: Any) -> Any:
    if dtype is None:
        return None
    for known in _FLOAT_DTYPES:
        if jnp.dtype(known) == dtype:
            return jnp.dtype(known)
    raise ShardingError(f"{name}={dtype!r} is not one of {', '.join(_FLOAT_DTYPES)} or None.")


def read_state_dtype(dtype: Any) -> Any:
    if dtype is None or jnp.dtype("float32") == dtype:
        return None
    if jnp.dtype("bfloat16") == dtype:
        return jnp.dtype("bfloat16")
    raise ShardingError(f"state_dtype={dtype!r} is not one of bfloat16, float32 or None.")


def stored_in(state_dtype: Any, p: Placement) -> Placement:
    if state_dtype is None or not (p.trainable and jnp.issubdtype(p.dtype, jnp.floating)):
        return p
    return dataclasses.replace(p, dtype=state_dtype, own_dtype=p.dtype)


def _select_fp8(fp8: bool | Patterns, leaves: Sequence[Leaf]) -> set[str]:
    matrices = [
        leaf
        for leaf in leaves
        if len(leaf.shape) - leaf.stacked >= 2
        and jnp.issubdtype(leaf.dtype, jnp.floating)
        and not leaf.path.endswith(_NEVER_IN_FP8)
    ]
    if not isinstance(fp8, bool):
        return select("The fp8= pattern", fp8, matrices)
    in_layers = {x.tied_to or x.path for x in matrices if x.stacked or fold(x.path) != x.path}
    if fp8 and not in_layers:
        raise ShardingError(
            "fp8=True takes the matrices of numbered or stacked layers, and there are none. Name "
            "the weights instead, as in fp8='**/kernel'."
        )
    return in_layers if fp8 else set()


def _select_cast(cast: Patterns | None, leaves: Sequence[Leaf]) -> dict[str, bool]:
    """By path, where that differs from whether the leaf trains."""
    if cast is None:
        return {}
    floating = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]
    chosen = select("The cast= pattern", cast, floating)
    return {x.path: not x.trainable for x in floating if (x.path in chosen) != x.trainable}


def _frozen_copies(leaves: Sequence[Leaf]) -> set[str]:
    """Untrained leaves that are like a trained one but for the name of a module above them."""

    def twins(leaf: Leaf) -> set[Any]:
        names = leaf.path.split("/")
        paths = [(*names[:i], "*", *names[i + 1 :]) for i in range(len(names) - 1)]
        return {(path, leaf.shape, leaf.dtype) for path in [*paths, ("*", *names)]}

    trained = {twin for leaf in leaves if leaf.trainable for twin in twins(leaf)}
    frozen = (x for x in leaves if not x.trainable and jnp.issubdtype(x.dtype, jnp.floating))
    return {leaf.path for leaf in frozen if not trained.isdisjoint(twins(leaf))}


def _mark(leaves: list[Leaf], stacked: Patterns | None, trainable: Patterns | None) -> list[Leaf]:
    """Apply what the caller said of the leaves over what Flax did."""
    if stacked is not None:
        candidates = [dataclasses.replace(leaf, stacked=True) for leaf in leaves if leaf.shape]
        chosen = select("The stacked= pattern", stacked, candidates)
        leaves = [dataclasses.replace(x, stacked=x.stacked or x.path in chosen) for x in leaves]
    if trainable is not None:
        floating = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact)]
        chosen = select("The trainable= pattern", trainable, floating)
        leaves = [dataclasses.replace(x, trainable=x.path in chosen) for x in leaves]
    return leaves


def _match(rules: Sequence[Rule], leaves: Sequence[Leaf]) -> tuple[dict[str, Rule], list[str]]:
    """The first rule that matches each path, and a note on each rule that decides nothing."""
    winners: dict[str, Rule] = {}
    notes = []
    for rule in rules:
        found = [x for x in leaves if matches(rule.weight_pattern, x.path, stacked=x.stacked)]
        won = [winners.setdefault(x.tied_to or x.path, rule) is rule for x in found]
        if not found and rule.kind == "override":
            raise no_match("The override", rule.pattern, leaves)
        if not found:
            notes.append(f"The {rule} matches no parameter.")
        elif not any(won) and rule.kind == "override":
            notes.append(f"The {rule} has no effect: earlier overrides match all that it does.")
    return winners, notes


def _check_activation_overrides(rules: Sequence[Rule], declared: Sequence[str] | None) -> None:
    """Other models' names are known only once a loss is traced, and are checked then."""
    if declared is None:
        return
    known = {f"@{name}" for name in declared} | {r.pattern for r in rules if r.kind == "rule"}
    for rule in rules:
        is_named = not rule.role and not rule.is_input
        if is_named and not any(matches(rule.pattern, name) for name in known):
            raise ShardingError(
                f"The {rule} matches no activation of this model. The nearest names are "
                f"{nearest(rule.pattern, known)}. A name from your own loss goes in rules."
            )


def _annotation_rule(leaf: Leaf, axes: Axes) -> Rule | None:
    if leaf.annotation is None or len(leaf.annotation) > len(leaf.shape):
        return None
    names = leaf.annotation + (None,) * (len(leaf.shape) - len(leaf.annotation))
    free = set(axes.mesh.axis_names)  # A logical name that maps to no axis splits nothing.
    dims = []
    for dim in dims_of(PartitionSpec(*names))[leaf.stacked :]:
        dims.append([name for name in dim if name in free])
        free -= set(dim)
    return Rule("annotation", "", spec_of(dims))


def _place(leaf: Leaf, rule: Rule | None, axes: Axes, zero: int, compute_dtype: Any) -> Placement:
    shape = leaf.shape[leaf.stacked :]
    name = f"one layer of {leaf.path}" if leaf.stacked else leaf.path
    annotation = _annotation_rule(leaf, axes)
    rule = rule or annotation
    spec, notes = rule.fit(name, shape, axes) if rule else (spec_of([()] * len(shape)), [])
    if rule and expert_split(rule.spec, axes) and not expert_split(spec, axes):
        count = shape[experts_dim(rule.spec)]
        raise ShardingError(
            f"{axes.describe(axes.experts)} does not divide the {count} experts of {name}: "
            f"{count} % {axes.size(axes.experts)} = {count % axes.size(axes.experts)}. "
            f"Choose a size that divides {count}, and give the other devices to data."
        )
    stored, written = spec, annotation.fit(name, shape, axes)[0] if annotation else spec
    # A frozen matrix has no optimizer state, so only the stage that shards weights touches it.
    if zero >= 1 if leaf.trainable else zero == 3 and len(shape) >= 2:
        stored = split_over_data(shape, spec, axes)
        if (names := zero_axes(spec, axes)) and set(names).isdisjoint(axes_in(stored)):
            notes.append(f"ZeRO cannot split it: {axes.describe(names)} divides no dimension")
    dtype = leaf.dtype
    if leaf.trainable and compute_dtype is not None:
        dtype = jnp.promote_types(dtype, jnp.float32)
    layer_axis = [()] * leaf.stacked
    return Placement(
        path=leaf.path,
        shape=leaf.shape,
        dtype=dtype,
        stored=spec_of([*layer_axis, *dims_of(stored)]),
        used=spec_of([*layer_axis, *dims_of(as_used(spec, axes))]),
        source=str(rule) if rule else "no rule",
        trainable=leaf.trainable,
        stacked=leaf.stacked,
        notes=tuple(notes),
        written=spec_of([*layer_axis, *dims_of(written)]),
    )
