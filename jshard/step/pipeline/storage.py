"""Between how weights are stored, and stacks `[stage, slot, ...]` of the layers that stages run."""

import collections
import functools
import operator
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jshard.passes.quantizing import FORWARD, largest_of, quantize
from jshard.sharding.plan import Plan
from jshard.step.pipeline.layer_loop import Slice
from jshard.utils.partition_specs import Dims, dims_of, spec_of


def cast(plan: Plan, leaves: Sequence[jax.Array], leaf: int) -> jax.Array:
    """With no constraint on the cast shard, XLA would send float32."""
    p, x = plan.placements[leaf], leaves[leaf]
    dtype = plan.compute_dtype_of(p)
    return plan.axes.constrain(x if x.dtype == dtype else x.astype(dtype), p.stored)


def to_stages(plan: Plan, leaves: Sequence[jax.Array], slices: Sequence[Slice]) -> jax.Array:
    """`slices` are those of the first stage's slots, then of the second's, and so on."""
    return _to_stages(plan, {x.leaf: cast(plan, leaves, x.leaf) for x in _one_each(slices)}, slices)


def to_stages_in_fp8(
    plan: Plan, leaves: Sequence[jax.Array], slices: Sequence[Slice]
) -> tuple[jax.Array, jax.Array]:
    """And each slot's largest magnitude. Quantized where they are stored, half the bytes travel."""
    narrow, largest = {}, {}
    for i, layer in _one_each(slices):
        x = cast(plan, leaves, i)
        largest[i] = largest_of(x, by_layer=layer is not None)
        narrow[i] = plan.axes.constrain(quantize(x, largest[i], FORWARD), plan.placements[i].stored)
    by_slot = _picked(largest, slices).reshape(plan.schedule.stages, -1)
    return _to_stages(plan, narrow, slices), by_slot


def _one_each(slices: Sequence[Slice]) -> list[Slice]:
    return list({x.leaf: x for x in slices}.values())


def _to_stages(plan: Plan, leaves: Mapping[int, jax.Array], slices: Sequence[Slice]) -> jax.Array:
    is_own = _are_own_layers(plan, slices)
    stack = leaves[slices[0].leaf] if is_own else _picked(leaves, slices)
    stack = stack.reshape(plan.schedule.stages, -1, *stack.shape[1:])
    return stack if is_own else _exchange(plan, stack, slices[0], outward=True)


def _picked(leaves: Mapping[int, jax.Array], slices: Sequence[Slice]) -> jax.Array:
    if len(leaves) == 1 and slices[0].layer is not None:
        return leaves[slices[0].leaf][np.array([x.layer for x in slices])]
    return jnp.stack([leaves[i] if layer is None else leaves[i][layer] for i, layer in slices])


class Collector:
    """The way back. Where several slots hold one weight, their arrays are added up."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._whole: dict[int, list[jax.Array]] = collections.defaultdict(list)
        self._layers: dict[Slice, list[jax.Array]] = collections.defaultdict(list)

    def add_whole(self, leaf: int, x: jax.Array) -> None:
        self._whole[leaf].append(self._plan.axes.constrain(x, self._plan.placements[leaf].stored))

    def add_stack(self, stack: jax.Array, slices: Sequence[Slice], is_real: np.ndarray) -> None:
        plan, first = self._plan, slices[0]
        if _are_own_layers(plan, slices):
            return self.add_whole(first.leaf, jax.lax.collapse(stack, 0, 2))
        flat = jax.lax.collapse(_exchange(plan, stack, first, outward=False), 0, 2)
        real = sorted((slices[i], i) for i in np.flatnonzero(is_real).tolist())
        if [own for own, _ in real] == _every_layer(plan, first):
            return self.add_whole(first.leaf, flat[np.array([i for _, i in real])])
        for own, i in real:
            if own.layer is None:
                self.add_whole(own.leaf, flat[i])
            else:
                self._layers[own].append(flat[i])

    def total(self, leaf: int) -> jax.Array:
        p, parts = self._plan.placements[leaf], [*self._whole[leaf]]
        if found := [own for own in self._layers if own.leaf == leaf]:
            zeros = [jnp.zeros_like(self._layers[found[0]][0])]
            layers = [self._layers.get(own, zeros) for own in _every_layer(self._plan, found[0])]
            parts.append(jnp.stack([functools.reduce(operator.add, own) for own in layers]))
        total = functools.reduce(operator.add, parts or [jnp.zeros(p.shape, p.dtype)])
        return self._plan.axes.constrain(total, p.stored)


def _every_layer(plan: Plan, like: Slice) -> list[Slice]:
    depth = 0 if like.layer is None else plan.placements[like.leaf].shape[0]
    return [Slice(like.leaf, layer) for layer in range(depth)]


def _are_own_layers(plan: Plan, slices: Sequence[Slice]) -> bool:
    """Whether each stage stores just the layers that it runs, so that nothing has to move."""
    is_by_layer = dims_of(plan.placements[slices[0].leaf].stored, 1)[0] == plan.axes.stages
    return is_by_layer and list(slices) == _every_layer(plan, slices[0])


def _exchange(plan: Plan, stack: jax.Array, like: Slice, *, outward: bool) -> jax.Array:
    """Each stage has a part of every layer, and comes to have all of its own. Or the reverse."""
    axes, p = plan.axes, plan.placements[like.leaf]
    parts: Dims = ((), (), *dims_of(p.stored, len(p.shape))[like.layer is not None :])
    own = (axes.stages, *(tuple(x for x in dim if x not in axes.stages) for dim in parts[1:]))
    before, after = (spec_of(x) for x in ((parts, own) if outward else (own, parts)))
    dim = next((i for i, names in enumerate(parts) if names[-1:] == axes.stages), None)
    if dim is None:
        return axes.constrain(stack, after)

    def swap(x: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(x, axes.stages, *((0, dim) if outward else (dim, 0)), tiled=True)

    with jax.named_scope(f"{'gather' if outward else 'reduce'}[{p.path}]"):
        return jax.shard_map(swap, mesh=axes.mesh, in_specs=before, out_specs=after)(stack)
