"""Every operation as an einsum: which dimensions of its arrays can be split together.

A factor is one of the einsum's letters. Splitting it splits each dimension that carries it. An
operand without it is then read whole, and a result without it is a partial sum.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jshard.ir.program import Op

Shape = tuple[int, ...]
Letters = tuple[int | None, ...]  # a factor for each dimension, or None if it must stay whole


@dataclasses.dataclass(frozen=True)
class Factors:
    """`kind` says how it runs: a "view" is free, a "fused" or "reduce" operation joins its
    neighbours' kernel, and a "matmul", "attention", "lookup", "update" or "kernel" has its own."""

    kind: str
    sizes: tuple[int, ...]
    operands: tuple[Letters, ...]
    results: tuple[Letters, ...]
    flops: float = 0

    def is_summed(self, factor: int) -> bool:
        return any(factor not in result for result in self.results)


def lettered(
    kind: str,
    shapes: Sequence[Shape],
    operands: Sequence[Sequence[Any]],
    results: Sequence[Sequence[Any]],
    flops: float = 0,
) -> Factors:
    """Factors from any labels. Each can be split as far as all of its dimensions can."""
    sizes: dict[Any, int] = {}
    for shape, labels in zip(shapes, (*operands, *results), strict=True):
        for size, label in zip(shape, labels, strict=True):
            if label is not None:
                sizes[label] = math.gcd(size, sizes.get(label, 0))
    kept = {label: size for label, size in sizes.items() if size > 1}
    numbers = {label: i for i, label in enumerate(kept)}

    def letters(arrays: Sequence[Sequence[Any]]) -> tuple[Letters, ...]:
        return tuple(tuple(map(numbers.get, labels)) for labels in arrays)

    return Factors(kind, tuple(kept.values()), letters(operands), letters(results), flops)


def whole(op: Op, flops: float = 0) -> Factors:
    """Nothing of `op` can be split."""
    operands, results = ([[None] * len(x.shape) for x in xs] for xs in (op.inputs, op.outputs))
    return labelled(op, "kernel", operands, results, flops)


def labelled(op: Op, kind: str, operands: Any, results: Any, flops: float = 0) -> Factors:
    return lettered(kind, [x.shape for x in (*op.inputs, *op.outputs)], operands, results, flops)
