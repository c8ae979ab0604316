"""Matmuls that read and write tokens in the order in which a collective lays them out.

An all-gather by sequence delivers `[device, batch, seq / devices]`, and a reduce-scatter wants the
same. With several examples on a device, XLA transposes the whole residual stream on each side.
A matmul treats every token alike, so it can work in that order, and then only its other side,
which tensor parallelism has made narrow, is rearranged, inside the kernel next to it.
"""

import dataclasses
import functools

import jax

from jshard.ir.primitives import IDENTITIES, factors_of
from jshard.ir.program import Op, Value, single


@dataclasses.dataclass(frozen=True)
class TokenOrder:
    batch_shards: int
    sequence_shards: int  # of the gathered array
    devices: int  # that the collective joins

    def to_travel(self, x: jax.Array, dim: int = 0) -> jax.Array:
        """`dim` is the batch, and the sequence follows it."""
        examples = x.shape[dim] // self.batch_shards
        return self._swap(x, dim, examples, self.devices)

    def from_travel(self, x: jax.Array, dim: int = 0) -> jax.Array:
        examples = x.shape[dim] // self.batch_shards
        return self._swap(x, dim, self.devices, examples)

    def _swap(self, x: jax.Array, dim: int, outer: int, inner: int) -> jax.Array:
        """A device's `[batch, seq]`, from `[outer, inner, rest]` to `[inner, outer, rest]`."""
        before, (batch, length), after = x.shape[:dim], x.shape[dim : dim + 2], x.shape[dim + 2 :]
        shards = self.batch_shards, self.sequence_shards
        local = batch // shards[0], length // shards[1]
        y = x.reshape(*before, shards[0], local[0], shards[1], local[1], *after)
        y = y.swapaxes(dim + 1, dim + 2).reshape(*before, *shards, outer, inner, -1, *after)
        y = y.swapaxes(dim + 2, dim + 3).reshape(*before, *shards, *local, *after)
        return y.swapaxes(dim + 1, dim + 2).reshape(x.shape)


def token_dims(op: Op, array: Value, dim: int = 0) -> list[int | None] | None:
    """Where each array of the matmul `op` has the tokens that `array` has at `dim`, if it has.

    None if one of them has the batch and the sequence apart, or only one of the two.
    """
    factors, arrays = factors_of(op), [*op.inputs, *op.outputs]
    if op.name != "dot_general" or factors is None or arrays.count(array) != 1:
        return None
    letters = (*factors.operands, *factors.results)
    pair = letters[arrays.index(array)][dim : dim + 2]
    if len(pair) < 2 or None in pair:
        return None
    dims = [own.index(pair[0]) if pair[0] in own else None for own in letters]
    is_whole = all(
        pair[1] not in own if at is None else own[at : at + 2] == pair
        for own, at in zip(letters, dims, strict=True)
    )
    return dims if is_whole else None


class Reorderer:
    """Rewrites one straight run of operations, given in order to `rewrite`."""

    def __init__(self) -> None:
        self.gathered: dict[Value, TokenOrder] = {}  # of which there is a twin that travelled
        self.scattered: dict[Op, TokenOrder] = {}  # matmuls whose result will travel
        self._twins: dict[tuple[Value, TokenOrder, int], Value] = {}

    def arrive(self, travelled: Value, value: Value, order: TokenOrder) -> Op:
        self.gathered[value] = order
        return self._restore(travelled, value, order, 0)

    def rewrite(self, op: Op) -> list[Op]:
        source = next((x for x in op.inputs if x in self.gathered), None)
        if source and op.name in IDENTITIES:
            order = self.gathered[op.outputs[0]] = self.gathered[source]
            self._twins[op.outputs[0], order, 0] = self._twins[source, order, 0]
        elif op in self.scattered:
            return self._reordered(op, op.outputs[0], self.scattered[op])
        elif source and not op.is_unreduced and token_dims(op, source):
            return self._reordered(op, source, self.gathered[source])
        return [op]

    def _reordered(self, op: Op, array: Value, order: TokenOrder) -> list[Op]:
        *dims, result_dim = token_dims(op, array) or []
        ops = []
        for slot, (x, dim) in enumerate(zip(op.inputs, dims, strict=True)):
            if dim is None:
                continue
            if (x, order, dim) not in self._twins:
                twin = self._twins[x, order, dim] = dataclasses.replace(x)
                ops.append(
                    single("reorder", [x], twin, functools.partial(order.to_travel, dim=dim))
                )
            op.inputs[slot] = self._twins[x, order, dim]
        ops.append(op)
        if result_dim is not None and op not in self.scattered:
            result, op.outputs[0] = op.outputs[0], dataclasses.replace(op.outputs[0])
            ops.append(self._restore(op.outputs[0], result, order, result_dim))
        return ops

    def _restore(self, twin: Value, value: Value, order: TokenOrder, dim: int) -> Op:
        self._twins[value, order, dim] = twin
        return single("reorder", [twin], value, functools.partial(order.from_travel, dim=dim))
