"""The state of a run, born sharded."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.sharding import PartitionSpec

from jshard.sharding.abstract_params import AbstractParams, abstract_params
from jshard.sharding.layout import Placement, check_shapes
from jshard.sharding.offload import HOST_MEMORY, in_memory
from jshard.sharding.plan import Plan
from jshard.sharding.plan.optimizer_layout import first_state, optimizer_specs
from jshard.sharding.scope import following
from jshard.step import loss_scale
from jshard.utils.current_mesh import no_mesh
from jshard.utils.errors import ShardingError
from jshard.utils.runtime import compile_cache
from jshard.utils.runtime.dispatch import paced
from jshard.utils.statics import Statics
from jshard.utils.trees import PyTree, is_scales


class TrainState(struct.PyTreeNode):
    """All that one step hands to the next. `params` is your model, in its own type."""

    step: jax.Array
    params: PyTree
    opt_state: optax.OptState
    loss_scale: jax.Array  # used only when computing in float16

    @property
    def arrays(self) -> PyTree:
        """`params` with None for each leaf that is not an array."""
        return self.params


class _RegisteredByHand:
    def __init_subclass__(cls) -> None:
        """Keeps Flax from registering the subclass as a pytree."""


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class _StateWithStatics(_RegisteredByHand, TrainState):  # type: ignore[misc]  # Flax froze it.
    """It flattens to its arrays alone, so that a plain `jax.jit` takes it."""

    statics: Statics = dataclasses.field(repr=False)

    @property
    def arrays(self) -> PyTree:
        return self.statics.split(self.params)[0]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], Statics]:
        arrays, statics = self.statics.split(self.params)
        fields = {**vars(self), "params": arrays}
        names = (field.name for field in dataclasses.fields(TrainState))
        return [(jax.tree_util.GetAttrKey(name), fields[name]) for name in names], statics

    @classmethod
    def tree_unflatten(cls, statics: Statics, children: Sequence[PyTree]) -> TrainState:
        step, arrays, opt_state, scale = children
        return cls(step, statics.merge(arrays), opt_state, scale, statics)


def init_state(
    params: PyTree | Callable[[], PyTree], tx: optax.GradientTransformation, plan: Plan
) -> TrainState:
    """The state before the first step. No device ever holds more of an array than its shard.

    `params` is the tree, which is copied, or a function of no arguments that builds it.
    """
    plan.axes.require_devices()
    compile_cache.guard(plan.axes.device)
    abstract = abstract_params(params, plan.axes)
    create = _creator(abstract, tx, plan)
    for i, x in abstract.existing.items():
        if isinstance(x, jax.ShapeDtypeStruct):
            raise ShardingError(
                f"{plan.placements[i].path} is only a shape. init_state needs arrays, or a "
                "function that builds them; abstract_state takes shapes."
            )
    with no_mesh():
        existing = {
            i: paced(jax.device_put(x, plan.axes.sharding(plan.placements[i].stored)))
            for i, x in abstract.existing.items()
        }
        shardings = state_shardings(create.eval_shape(existing), plan)
        return jax.jit(create, out_shardings=shardings)(existing)


def abstract_state(
    params: PyTree | Callable[[], PyTree], tx: optax.GradientTransformation, plan: Plan
) -> TrainState:
    """The shapes and shardings of `init_state`'s result, to compile a step without running it."""
    abstract = abstract_params(params, plan.axes)
    leaves = abstract.leaves
    existing = {
        i: jax.ShapeDtypeStruct(leaves[i].shape, leaves[i].dtype) for i in abstract.existing
    }
    with no_mesh():
        shapes = _creator(abstract, tx, plan).eval_shape(existing)
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        state_shardings(shapes, plan),
    )


def state_shardings(state: TrainState, plan: Plan) -> TrainState:
    whole, optimizer = plan.axes.sharding(PartitionSpec()), []
    specs = optimizer_specs(state.opt_state, plan)
    for x, spec in zip(jax.tree.leaves(state.opt_state), specs, strict=True):
        sharding = plan.axes.sharding(spec)
        is_offloaded = "optimizer" in plan.offload and len(x.shape) > 1 and 0 not in x.shape
        optimizer.append(in_memory(sharding, HOST_MEMORY) if is_offloaded else sharding)
    weights = (plan.axes.sharding(p.stored) for p in plan.placements)
    return jax.tree.unflatten(jax.tree.structure(state), [whole, *weights, *optimizer, whole])


def _creator(abstract: AbstractParams, tx: optax.GradientTransformation, plan: Plan) -> Any:
    check_shapes([(leaf.path, leaf.shape) for leaf in abstract.leaves], plan.shapes)
    for leaf, placement in zip(abstract.leaves, plan.placements, strict=True):
        if leaf.tied_to and not placement.tied_to:
            raise ShardingError(
                f"{leaf.path} is tied to {leaf.tied_to}, but the plan was made from shapes that "
                "do not show it. Make the plan from the model or the function that builds it."
            )

    @jax.jit
    def create(existing: dict[int, jax.Array]) -> TrainState:
        given = {**abstract.build(), **existing}
        with following(plan):
            return from_leaves([_master(given[i], p, plan) for i, p in enumerate(plan.placements)])

    def from_leaves(leaves: list[jax.Array]) -> TrainState:
        trained = plan.trained_tree(abstract.structure, [leaves[i] for i in plan.trained])
        state = TrainState(
            step=jnp.zeros((), jnp.int32),
            params=abstract.structure.unflatten(leaves),
            opt_state=first_state(tx, plan, trained),
            loss_scale=jnp.float32(loss_scale.INITIAL),
        )
        if abstract.statics.values:
            state = _StateWithStatics.tree_unflatten(abstract.statics, [*vars(state).values()])
        # Copies, so that donation deletes nothing of the caller's. Weak types go too: the first
        # step would return strong ones, and the second would then be compiled anew.
        return jax.tree.map(lambda x: jnp.array(x, dtype=jax.typeof(x).dtype, copy=True), state)

    return create


def _master(x: jax.Array, placement: Placement, plan: Plan) -> jax.Array:
    if is_scales(placement.path):
        # They are made from their matrix, so XLA should move them only once they are finished.
        kernel = f"{placement.path.removesuffix('scales')}kernel"
        for p in plan.placements:
            if p.path == kernel and len(p.shape) == x.ndim:
                x = plan.axes.constrain(x, p.stored)
    x = plan.axes.constrain(x, placement.stored)
    if placement.own_dtype is not None:
        return x.astype(placement.dtype)
    return x.astype(jnp.promote_types(x.dtype, placement.dtype)) if placement.trainable else x
