"""The factors of the operations that run as kernels of their own: matmuls, lookups, attention."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jshard.hardware.compile_only import STAND_IN_TARGET
from jshard.hardware.costs import attention_flops
from jshard.ir.factors import Factors, Letters, Shape, labelled, whole
from jshard.ir.program import Op


def dot(op: Op) -> Factors:
    contracted, batched = op.params["dimension_numbers"]
    operands: list[list[Any]] = []
    for side, x in enumerate(op.inputs[:2]):
        shared = {dim: ("sum", i) for i, dim in enumerate(contracted[side])}
        shared |= {dim: ("batch", i) for i, dim in enumerate(batched[side])}
        operands.append([shared.get(dim, (side, dim)) for dim in range(len(x.shape))])
    result: list[Any] = [("batch", i) for i in range(len(batched[0]))]
    result += [label for labels in operands for label in labels if label[0] in (0, 1)]
    depth = math.prod(op.inputs[0].shape[dim] for dim in contracted[0])
    operands += [[] for _ in op.inputs[2:]]  # FP8's scales
    return labelled(op, "matmul", operands, [result], 2 * math.prod(op.outputs[0].shape) * depth)


def convolution(op: Op) -> Factors:
    """Images are split by example and by channel. A split of their pixels would need halos."""
    specs, (image, kernel) = op.params["dimension_numbers"], op.inputs
    names: list[tuple[Any, Any]] = [("n", "in"), ("out", "in"), ("n", "out")]
    if op.params["feature_group_count"] > 1:
        names = [("n", "group"), ("group", None), ("n", "group")]
    elif op.params["batch_group_count"] > 1:
        names = [("group", "in"), ("group", "in"), (None, "group")]
    labels = [
        [dict(zip(spec, pair, strict=False)).get(dim) for dim in range(len(image.shape))]
        for spec, pair in zip(specs, names, strict=True)
    ]
    taps = math.prod(kernel.shape) / max(1, kernel.shape[specs.rhs_spec[0]])
    taps /= math.prod(op.params["lhs_dilation"])  # The zeros of a strided one's transpose.
    factors = labelled(
        op, "matmul", labels[:2], labels[2:], 2 * math.prod(op.outputs[0].shape) * taps
    )
    groups = op.params["feature_group_count"] * op.params["batch_group_count"]
    group = factors.operands[1][specs.rhs_spec[0]] if groups > 1 else None
    sizes = [math.gcd(n, groups) if i == group else n for i, n in enumerate(factors.sizes)]
    return dataclasses.replace(factors, sizes=tuple(sizes))


def _indexed(
    table: Shape,
    indices: Shape,
    rows: Shape,
    windows: Sequence[int],
    picked: Sequence[int],
    batched: dict[int, int],
) -> tuple[list[Any], list[Any], list[Any]]:
    """Labels for a table, its indices, and the rows picked. `batched` pairs the first two."""
    table_labels: list[Any] = [("table", dim) for dim in range(len(table))]
    index_labels: list[Any] = [("index", dim) for dim in range(len(indices) - 1)]
    for table_dim, index_dim in batched.items():
        table_labels[table_dim] = index_labels[index_dim]
    spanned = (dim for dim in range(len(table)) if dim not in picked and dim not in batched)
    positions: Iterator[Any] = iter(index_labels)
    row_labels = []
    for dim, size in enumerate(rows):
        if dim not in windows:
            row_labels.append(next(positions))
            continue
        source = next(spanned)
        if size != table[source]:
            table_labels[source] = None
        row_labels.append(table_labels[source])
    return table_labels, [*index_labels, None], row_labels


def gather(op: Op) -> Factors:
    """Where the table's rows are split, each device looks up its own, which gives a partial sum."""
    n = op.params["dimension_numbers"]
    batched = dict(zip(n.operand_batching_dims, n.start_indices_batching_dims, strict=True))
    first, second, third = (x.shape for x in (*op.inputs, *op.outputs))
    table, indices, rows = _indexed(
        first, second, third, n.offset_dims, n.collapsed_slice_dims, batched
    )
    return labelled(op, "lookup", [table, indices], [rows])


def scatter(op: Op) -> Factors:
    n = op.params["dimension_numbers"]
    batched = dict(zip(n.operand_batching_dims, n.scatter_indices_batching_dims, strict=True))
    first, second, third = (x.shape for x in op.inputs)
    operands = _indexed(first, second, third, n.update_window_dims, n.inserted_window_dims, batched)
    table = operands[0]
    if op.name == "scatter":  # Assignments, unlike sums, cannot be merged across devices.
        return labelled(
            op, "update", [[x if x in table else None for x in xs] for xs in operands], [table]
        )
    return labelled(op, "update", operands, [table])


def is_stand_in(op: Op) -> bool:
    return op.params.get("target_name") == STAND_IN_TARGET and len(op.inputs[0].shape) == 4


def attention(op: Op) -> Factors:
    """By examples and by heads. Keys with too few heads for the split are read whole."""
    q, k, v = (x.shape for x in op.inputs[:3])
    if len(q) != 4:
        return whole(op)
    batch, _, heads, _ = q
    by_token = q, k, v, (*q[:3], v[3])

    def letters(shape: Shape) -> Letters:
        rows = 0 if shape[:1] == (batch,) else None
        if shape in by_token:
            return rows, None, 1, None
        by_heads = 1 if shape[1:2] == (heads,) else None
        return tuple(itertools.islice([rows, by_heads, *[None] * len(shape)], len(shape)))

    is_backward = sum(x.shape in by_token for x in op.outputs) >= 3
    is_causal = is_stand_in(op) or "CAUSAL" in str(op.params.get("mask_type"))
    flops = attention_flops(q, v, causal=is_causal, backward=is_backward)
    operands, results = (tuple(letters(x.shape) for x in xs) for xs in (op.inputs, op.outputs))
    return Factors("attention", (batch, heads), operands, results, flops)
