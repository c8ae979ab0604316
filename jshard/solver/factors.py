"""Every operation as an einsum: which dimensions of its arrays can be split together.

A factor is one of the einsum's letters. Splitting it splits each dimension that carries it. An
operand without it is then read whole, and a result without it is a partial sum.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from jshard.absent import STAND_IN_TARGET
from jshard.zero.program import Op

Shape = tuple[int, ...]
Letters = tuple[int | None, ...]  # a factor for each dimension, or None if it must stay whole

_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type cos cosh digamma div
    eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igamma_grad_a igammac imag
    integer_pow is_finite le le_to lgamma log log1p logistic lt lt_to max min mul mulhi ne neg
    nextafter not one_minus_square or polygamma population_count pow random_bits random_clone
    random_fold_in random_seed random_split random_unwrap random_wrap real
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square sub tan tanh threefry2x32 xor zeta""".split()  # noqa: SIM905
)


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


def factors_of(op: Op) -> Factors | None:
    """None if there is no rule for `op`."""
    if op.name in _ELEMENTWISE:
        return _aligned(op, "fused")
    if op.name.startswith("dot_product_attention") or _is_stand_in(op):
        return _attention(op)
    rule = _RULES.get(op.name)
    return rule(op) if rule else None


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
    return _of(op, "kernel", operands, results, flops)


def _of(op: Op, kind: str, operands: Any, results: Any, flops: float = 0) -> Factors:
    return lettered(kind, [x.shape for x in (*op.inputs, *op.outputs)], operands, results, flops)


def _aligned(op: Op, kind: str, fixed: Collection[int] = ()) -> Factors:
    """Dimension i of every array goes together, unless it is `fixed` or is broadcast."""
    shape = op.outputs[0].shape

    def labels(own: Shape) -> list[int | None]:
        return [
            i if i not in fixed and shape[i : i + 1] == (size,) else None
            for i, size in enumerate(own)
        ]

    operands, results = ([labels(x.shape) for x in xs] for xs in (op.inputs, op.outputs))
    return _of(op, kind, operands, results)


def _resized(op: Op) -> Factors:
    """Slices, pads and concatenations: the dimensions that they change stay whole."""
    shapes = [x.shape for x in (*op.inputs, *op.outputs) if x.shape]
    fixed = {i for i, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1}
    padding = enumerate(op.params.get("padding_config", ()))
    kind = "update" if op.name == "dynamic_update_slice" else "fused"
    return _aligned(op, kind, fixed | {i for i, widths in padding if any(widths)})


def _along(parameter: str, kind: str = "kernel") -> Callable[[Op], Factors]:
    def rule(op: Op) -> Factors:
        dims, rank = op.params.get(parameter, -1), len(op.inputs[0].shape)
        return _aligned(op, kind, dims if isinstance(dims, tuple) else [dims % rank])

    return rule


def _windowed(op: Op) -> Factors:
    names = ("window_dimensions", "window_strides", "padding")
    windows = enumerate(zip(*(op.params[name] for name in names), strict=True))
    return _aligned(op, "kernel", [i for i, (n, step, pad) in windows if n * step > 1 or any(pad)])


def _reduce(op: Op) -> Factors:
    reduced = op.params["axes" if "axes" in op.params else "dimensions"]
    can_split = op.name.startswith("reduce_")
    dims = range(len(op.inputs[0].shape))
    labels = [i if can_split or i not in reduced else None for i in dims]
    kept = [i for i in dims if i not in reduced]
    operands = [labels if x.shape else [] for x in op.inputs]
    return _of(op, "reduce", operands, [kept] * len(op.outputs))


def _broadcast(op: Op) -> Factors:
    source, shape = op.inputs[0].shape, op.outputs[0].shape
    dims = zip(source, op.params["broadcast_dimensions"], strict=True)
    kind = "view" if math.prod(source) == math.prod(shape) else "fused"
    return _of(op, kind, [[i if n == shape[i] else None for n, i in dims]], [range(len(shape))])


def _transpose(op: Op) -> Factors:
    return _of(op, "view", [range(len(op.inputs[0].shape))], [op.params["permutation"]])


def _reshape(op: Op) -> Factors:
    """Two dimensions split alike if as many elements come ahead of each."""
    if op.params.get("dimensions") is not None and op.name == "reshape":
        return whole(op)

    def starts(shape: Shape) -> list[int | None]:
        return [math.prod(shape[:i]) if size > 1 else None for i, size in enumerate(shape)]

    before, after = starts(op.inputs[0].shape), starts(op.outputs[0].shape)
    shared = set(before) & set(after)
    before, after = ([x if x in shared else None for x in xs] for xs in (before, after))
    return _of(op, "view", [before], [after])


def _stack(op: Op) -> Factors:
    many, [one] = (op.inputs, op.outputs) if op.name == "stack" else (op.outputs, op.inputs)
    labels = [None if i == op.params["axis"] else i for i in range(len(one.shape))]
    parts = [[label for label in labels if label is not None]] * len(many)
    return _of(op, "fused", *((parts, [labels]) if op.name == "stack" else ([labels], parts)))


def _dot(op: Op) -> Factors:
    contracted, batched = op.params["dimension_numbers"]
    operands: list[list[Any]] = []
    for side, x in enumerate(op.inputs[:2]):
        shared = {dim: ("sum", i) for i, dim in enumerate(contracted[side])}
        shared |= {dim: ("batch", i) for i, dim in enumerate(batched[side])}
        operands.append([shared.get(dim, (side, dim)) for dim in range(len(x.shape))])
    result: list[Any] = [("batch", i) for i in range(len(batched[0]))]
    result += [label for labels in operands for label in labels if label[0] in (0, 1)]
    depth = math.prod(op.inputs[0].shape[dim] for dim in contracted[0])
    return _of(op, "matmul", operands, [result], 2 * math.prod(op.outputs[0].shape) * depth)


def _convolution(op: Op) -> Factors:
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
    factors = _of(op, "matmul", labels[:2], labels[2:], 2 * math.prod(op.outputs[0].shape) * taps)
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


def _gather(op: Op) -> Factors:
    """Where the table's rows are split, each device looks up its own, which gives a partial sum."""
    n = op.params["dimension_numbers"]
    batched = dict(zip(n.operand_batching_dims, n.start_indices_batching_dims, strict=True))
    first, second, third = (x.shape for x in (*op.inputs, *op.outputs))
    table, indices, rows = _indexed(
        first, second, third, n.offset_dims, n.collapsed_slice_dims, batched
    )
    return _of(op, "lookup", [table, indices], [rows])


def _scatter(op: Op) -> Factors:
    n = op.params["dimension_numbers"]
    batched = dict(zip(n.operand_batching_dims, n.scatter_indices_batching_dims, strict=True))
    first, second, third = (x.shape for x in op.inputs)
    operands = _indexed(first, second, third, n.update_window_dims, n.inserted_window_dims, batched)
    table = operands[0]
    if op.name == "scatter":  # Assignments, unlike sums, cannot be merged across devices.
        return _of(
            op, "update", [[x if x in table else None for x in xs] for xs in operands], [table]
        )
    return _of(op, "update", operands, [table])


def _is_stand_in(op: Op) -> bool:
    return op.params.get("target_name") == STAND_IN_TARGET and len(op.inputs[0].shape) == 4


def _attention(op: Op) -> Factors:
    """By examples and by heads. Keys with too few heads for the split are read whole."""
    q, k = (x.shape for x in op.inputs[:2])
    if len(q) != 4:
        return whole(op)
    batch, length, heads, _ = q

    def letters(shape: Shape) -> Letters:
        rows = 0 if shape[:1] == (batch,) else None
        if shape in (q, k):
            return rows, None, 1, None
        by_heads = 1 if shape[1:2] == (heads,) else None
        return tuple(itertools.islice([rows, by_heads, *[None] * len(shape)], len(shape)))

    is_backward = sum(x.shape in (q, k) for x in op.outputs) >= 3
    is_causal = _is_stand_in(op) or "CAUSAL" in str(op.params.get("mask_type"))
    flops = 4 * batch * length * heads * q[3] * k[1] * (2.5 if is_backward else 1)
    operands, results = (tuple(letters(x.shape) for x in xs) for xs in (op.inputs, op.outputs))
    return Factors("attention", (batch, heads), operands, results, flops / (1 + is_causal))


_RULES: dict[str, Callable[[Op], Factors]] = {
    name: rule
    for names, rule in {
        "dot_general": _dot,
        "conv_general_dilated": _convolution,
        "broadcast_in_dim": _broadcast,
        "transpose": _transpose,
        "reshape squeeze": _reshape,
        "stack unstack": _stack,
        "slice dynamic_slice dynamic_update_slice pad concatenate split tile": _resized,
        "rev": _along("dimensions", "fused"),
        "cumsum cumprod cummax cummin cumlogsumexp top_k": _along("axis"),
        "sort": _along("dimension"),
        "reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or reduce_xor": _reduce,
        "reduce argmax argmin": _reduce,
        "reduce_window reduce_window_sum reduce_window_max reduce_window_min": _windowed,
        "select_and_scatter_add select_and_gather_add": _windowed,
        "gather": _gather,
        "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max": _scatter,
    }.items()
    for name in names.split()
}
