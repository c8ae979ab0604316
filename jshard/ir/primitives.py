"""The one table of JAX's primitives: what each does to dimensions, and what else is true of it."""

import functools
import math
from collections.abc import Callable, Collection

import jax.numpy as jnp

from jshard.ir.factors import Factors, Shape, labelled, whole
from jshard.ir.kernels import attention, convolution, dot, gather, is_stand_in, scatter
from jshard.ir.program import Op


def _aligned(op: Op, kind: str = "fused", fixed: Collection[int] = ()) -> Factors:
    """Dimension i of every array goes together, unless it is `fixed` or is broadcast."""
    shape = op.outputs[0].shape

    def labels(own: Shape) -> list[int | None]:
        return [
            i if i not in fixed and shape[i : i + 1] == (size,) else None
            for i, size in enumerate(own)
        ]

    operands, results = ([labels(x.shape) for x in xs] for xs in (op.inputs, op.outputs))
    return labelled(op, kind, operands, results)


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
    return labelled(op, "reduce", operands, [kept] * len(op.outputs))


def _broadcast(op: Op) -> Factors:
    source, shape = op.inputs[0].shape, op.outputs[0].shape
    dims = zip(source, op.params["broadcast_dimensions"], strict=True)
    kind = "view" if math.prod(source) == math.prod(shape) else "fused"
    return labelled(
        op, kind, [[i if n == shape[i] else None for n, i in dims]], [range(len(shape))]
    )


def _transpose(op: Op) -> Factors:
    return labelled(op, "view", [range(len(op.inputs[0].shape))], [op.params["permutation"]])


def _reshape(op: Op) -> Factors:
    """Two dimensions split alike if as many elements come ahead of each."""
    if op.params.get("dimensions") is not None and op.name == "reshape":
        return whole(op)

    def starts(shape: Shape) -> list[int | None]:
        return [math.prod(shape[:i]) if size > 1 else None for i, size in enumerate(shape)]

    before, after = starts(op.inputs[0].shape), starts(op.outputs[0].shape)
    shared = set(before) & set(after)
    before, after = ([x if x in shared else None for x in xs] for xs in (before, after))
    return labelled(op, "view", [before], [after])


def _stack(op: Op) -> Factors:
    many, [one] = (op.inputs, op.outputs) if op.name == "stack" else (op.outputs, op.inputs)
    labels = [None if i == op.params["axis"] else i for i in range(len(one.shape))]
    parts = [[label for label in labels if label is not None]] * len(many)
    return labelled(op, "fused", *((parts, [labels]) if op.name == "stack" else ([labels], parts)))


_ELEMENTWISE = """abs acos acosh and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp clz complex conj cos cosh digamma div eq eq_to erf erf_inv
    erfc exp exp2 expm1 floor ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to
    lgamma log log1p logistic lt lt_to max min mul mulhi ne nextafter not one_minus_square or
    polygamma population_count pow random_bits random_clone random_fold_in random_seed random_split
    random_unwrap random_wrap real regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square tan tanh threefry2x32 xor
    zeta"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())

# Each row has the names of some primitives, the rule for their factors, and their traits:
#   linear:   f(a + b) = f(a) + f(b), in all the operands together
#   view:     only reads one array again, so it is cheaper to repeat than to keep
#   identity: gives its operand, exactly
#   free:     launches no kernel, and each result is the operand in the same position
#   barrier:  no use of any result starts until every operand is ready
#   sum:      gives a partial sum where a dimension that it adds up is split
_TABLE: list[tuple[str, Callable[[Op], Factors] | None, str]] = [
    (_ELEMENTWISE, _aligned, ""),
    ("add add_any sub neg", _aligned, "linear"),
    ("convert_element_type", _aligned, "linear view"),
    ("dot_general", dot, "sum"),
    ("conv_general_dilated", convolution, "sum"),
    ("gather", gather, "sum"),
    ("scatter-add", scatter, "sum"),
    ("scatter scatter-sub scatter-mul scatter-min scatter-max", scatter, ""),
    ("broadcast_in_dim", _broadcast, "linear view"),
    ("transpose", _transpose, "linear view"),
    ("reshape squeeze", _reshape, "linear view"),
    ("stack", _stack, "linear"),
    ("unstack", _stack, ""),
    ("slice pad concatenate", _resized, "linear"),
    ("layer_range", functools.partial(_aligned, kind="view", fixed=[0]), "view"),
    ("dynamic_slice dynamic_update_slice split tile", _resized, ""),
    ("rev", _along("dimensions", "fused"), "linear"),
    ("cumsum cumprod cummax cummin cumlogsumexp top_k", _along("axis"), ""),
    ("sort", _along("dimension"), ""),
    ("reduce_sum", _reduce, "linear sum"),
    ("reduce_max reduce_min reduce_prod reduce_and reduce_or reduce_xor", _reduce, ""),
    ("reduce argmax argmin", _reduce, ""),
    ("reduce_window reduce_window_sum reduce_window_max reduce_window_min", _windowed, ""),
    ("select_and_scatter_add select_and_gather_add", _windowed, ""),
    ("alias copy name", None, "linear view identity free"),
    ("reduce_precision stop_gradient", None, "view free"),
    ("device_put layout_constraint stage", None, "free"),
    ("barrier optimization_barrier", None, "barrier free"),
    ("sharding_constraint", None, "linear"),
]
_RULES = {name: rule for names, rule, _ in _TABLE for name in names.split()}
LINEAR, VIEWS, IDENTITIES, FREE, BARRIERS, SUMS = (
    frozenset(x for names, _, traits in _TABLE if trait in traits.split() for x in names.split())
    for trait in ("linear", "view", "identity", "free", "barrier", "sum")
)
# As HLO calls them.
COLLECTIVES = {
    "all_gather": "all-gather",
    "all_to_all": "all-to-all",
    "reduce_scatter": "reduce-scatter",
    "psum": "all-reduce",
    "psum_invariant": "all-reduce",
}


def is_attention(op: Op) -> bool:
    return op.name.startswith("dot_product_attention") or is_stand_in(op)


def is_fp8_matmul(op: Op) -> bool:
    """Its scales follow its two operands."""
    return op.name == "dot_general" and len(op.inputs) > 2


def factors_of(op: Op) -> Factors | None:
    """None if there is no rule for `op`."""
    if is_attention(op):
        return attention(op)
    rule = _RULES.get(op.name)
    return rule(op) if rule else None


def is_linear(op: Op) -> bool:
    if op.name == "convert_element_type":  # A custom gradient may be quantizing.
        dtype = op.params["new_dtype"]
        return jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 2
    return op.name in LINEAR
