"""Gradients as partial sums, which no device has to send until it is told to.

A weight's gradient ends in a sum over the batch: a matmul, a reduction or a scatter. Giving that
sum a leading dimension, one partial sum for each data shard, makes it local. It is the same sum in
another order, so this holds for any loss, even one that couples its examples.
"""

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard.ir.batch_dims import BatchDims
from jshard.ir.primitives import SUMS, factors_of, is_linear
from jshard.ir.program import Loop, Op, Program, Value, single

# The dimensions of an operand that a sum is split along, outermost first, and into how many parts.
_Cuts = tuple[tuple[int, int], ...]
# By position: each operand's cuts if the operation sums over the batch, or else None.
_Chain = dict[int, Sequence[_Cuts] | None]


class SumSplitter:
    """Splits sums in `program`. Operations that this needs go into `added`, by position."""

    def __init__(self, program: Program, batch_dims: BatchDims) -> None:
        self._program, self._batch_dims = program, batch_dims
        ops = program.ops
        self.producers = {x: position for position, op in enumerate(ops) for x in op.outputs}
        self.uses = collections.Counter([*program.outputs, *(x for op in ops for x in op.inputs)])
        self.added: dict[int, list[Op]] = collections.defaultdict(list)
        self._bodies: dict[Loop, SumSplitter] = {}

    def split(self, gradient: Value, shards: int, given: Collection[Value] = ()) -> bool:
        """Make `gradient` a partial sum, if it comes of sums over the batch by linear steps."""
        chain, reached = self._chain(gradient, shards)
        partials = set(given)
        for position, dims in sorted(chain.items()):
            op = self._program.ops[position]
            if isinstance(op.run, Loop):
                sums = reached.intersection(op.outputs)
                partials.update(x for x in sums if self._split_carry(position, x, shards))
                continue
            if not dims and not partials.intersection(op.inputs):
                continue
            partials.update(op.outputs)
            if (
                op.name == "sharding_constraint"
            ):  # The plan, not an annotation, lays out a gradient.
                op.run = lambda x: [x]
                continue
            ways = dims or [()] * len(op.inputs)
            is_ready = [x in partials for x in op.inputs]
            is_shared = [
                x in self._factors(op) or _is_zero(self._program.constants.get(x))
                for x in op.inputs
            ]
            op.run = _per_shard(op.run, ways, is_ready, is_shared, shards)
        return gradient in partials

    def _chain(self, gradient: Value, shards: int) -> tuple[_Chain, set[Value]]:
        """The steps that lead to `gradient` and to nothing else, and the values that they read."""
        chain: _Chain = {}
        reached, pending = set(), [gradient]
        while pending and shards > 1:
            value = pending.pop()
            if self.uses[value] != 1:
                continue
            reached.add(value)
            if value not in self.producers:
                continue
            op = self._program.ops[self.producers[value]]
            dims, factors = _summed_dims(op, self._batch_dims, shards), self._factors(op)
            if isinstance(op.run, Loop):
                chain[self.producers[value]] = None
            elif dims or factors or is_linear(op):
                chain[self.producers[value]] = dims
                terms = (x for i, x in enumerate(op.inputs) if not dims or not dims[i])
                pending += [x for x in terms if x not in factors]
        return chain, reached

    def _factors(self, op: Op) -> list[Value]:
        """The operands that all partial sums share, where `op` is linear in the others."""
        if op.name == "dot_general":
            return op.inputs[2:]  # FP8's scales
        if op.name == "scatter-add":  # Repeated after the sum, it would round differently on GPUs.
            return op.inputs[1:2]
        return [x for x in op.inputs if self._is_uniform(x)][:1] if op.name == "mul" else []

    def _is_uniform(self, value: Value) -> bool:
        if value.shape and value in self.producers:
            op = self._program.ops[self.producers[value]]
            return op.name in ("broadcast_in_dim", "copy") and self._is_uniform(op.inputs[0])
        return not value.shape

    def _split_carry(self, position: int, total: Value, shards: int) -> bool:
        """Keep a loop's running total as partial sums, if the loop only ever adds to it."""
        op = self._program.ops[position]
        loop, slot = op.run, op.outputs.index(total)
        assert isinstance(loop, Loop)
        if slot >= loop.carry_count:
            return False
        if loop not in self._bodies:
            self._bodies[loop] = SumSplitter(loop.body, self._batch_dims)
        body, entry = self._bodies[loop], loop.constant_count + slot
        before, after = loop.body.inputs[entry], loop.body.outputs[slot]
        chain, reached = body._chain(after, shards)
        is_nested = any(isinstance(loop.body.ops[i].run, Loop) for i in chain)
        if before not in reached or is_nested or not any(chain.values()):
            return False
        body.split(after, shards, [before])
        start, op.inputs[entry] = op.inputs[entry], Value(total.shape)
        as_partials = functools.partial(_counted_once, shards=shards)
        self.added[position].append(single("partials", [start], op.inputs[entry], as_partials))
        return True


def _is_zero(constant: Any) -> bool:
    return constant is not None and not isinstance(constant, jax.Array) and not np.any(constant)


def _summed_dims(op: Op, batch_dims: BatchDims, shards: int) -> Sequence[_Cuts] | None:
    """If `op` sums over the batch, or over a split sequence, where those are in each operand."""
    # A convolution, once batched, would need a kernel for each shard. A lookup sums over its table.
    if op.name not in SUMS - {"conv_general_dilated", "gather"} or not (factors := factors_of(op)):
        return None

    def summed(dims: Mapping[Value, int]) -> list[int]:
        operands = zip(op.inputs, factors.operands, strict=True)
        found = (letters[dims[x]] for x, letters in operands if x in dims)
        return [factor for factor in found if factor is not None and factors.is_summed(factor)]

    batch, sequence = summed(batch_dims.batch), summed(batch_dims.sequence)
    parts = batch_dims.sequence_shards
    rows = shards // parts
    ways = [{b: rows, s: parts} for b in batch for s in sequence if b != s]
    ways = [way for way in ways if factors.sizes[next(iter(way))] % rows == 0]
    ways += [{s: parts} for s in sequence if rows == 1]
    ways += [{factor: shards} for factor in batch + sequence if factors.sizes[factor] % shards == 0]
    for way in ways:
        if all(len({factor in own for factor in way}) == 1 for own in factors.operands):
            return [
                tuple((own.index(factor), n) for factor, n in way.items() if factor in own)
                for own in factors.operands
            ]
    return None


def _cut(x: jax.Array, cuts: _Cuts) -> tuple[jax.Array, int]:
    """`x` with a dimension of shards, and where that is. Zeros fill a sequence's last shard."""
    if any(x.shape[dim] % n for dim, n in cuts):
        x = jnp.pad(x, [(0, -size % dict(cuts).get(i, 1)) for i, size in enumerate(x.shape)])
    shape, places = list(x.shape), [dim + sum(i < dim for i, _ in cuts) for dim, _ in cuts]
    for dim, n in sorted(cuts, reverse=True):
        shape[dim : dim + 1] = n, shape[dim] // n
    if len(cuts) == 1:
        return x.reshape(shape), places[0]
    return jax.lax.collapse(jnp.moveaxis(x.reshape(shape), places, (0, 1)), 0, 2), 0


def _counted_once(x: jax.Array, shards: int) -> jax.Array:
    """Partial sums of a term that owes nothing to the batch, such as a regularizer's."""
    is_first = (jnp.arange(shards) == 0).reshape(shards, *[1] * jnp.ndim(x))
    return jnp.where(is_first, x, jnp.zeros_like(x))


def _per_shard(
    run: Callable[..., Sequence[Any]],
    summed_dims: Sequence[_Cuts],
    is_partial: Sequence[bool],
    is_shared: Sequence[bool],
    shards: int,
) -> Callable[..., Sequence[Any]]:
    def per_shard(i: int, x: jax.Array) -> tuple[jax.Array, int | None]:
        if summed_dims[i]:
            return _cut(x, summed_dims[i])
        if is_partial[i] or is_shared[i]:
            return x, 0 if is_partial[i] else None
        return _counted_once(x, shards), 0

    def split_run(*args: Any) -> Sequence[Any]:
        operands, in_axes = zip(*(per_shard(i, x) for i, x in enumerate(args)), strict=True)
        return jax.vmap(run, in_axes)(*operands)

    return split_run
