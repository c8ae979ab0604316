"""Have the matmuls beside a collective read and write tokens in the order in which they travel."""

import dataclasses
import functools

from jshard.ir.primitives import IDENTITIES, factors_of
from jshard.ir.program import Op, Value, single
from jshard.sharding.token_order import TokenOrder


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
