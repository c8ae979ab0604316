"""Work out with NumPy what is known before the step runs."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jshard.ir.program import Op, Value
from jshard.recognition.graph import Graph
from jshard.recognition.views import keeps_order

DEEPEST = 64
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_SAME_NAMES = ("add", "abs", "sign", "sqrt", "exp", "log", "tanh", "square", "floor", "ceil")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    **{name: getattr(np, name) for name in _SAME_NAMES},
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "div": lambda a, b: np.true_divide(a, b, dtype=np.float64),  # The cast truncates, as XLA does.
    "rem": np.fmod,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "convert_element_type": lambda x: x,
}
UNCHANGED = ("copy", "name", "stop_gradient", "sharding_constraint")


def computed(op: Op, *operands: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(FUNCTIONS[op.name](*operands)).astype(op.outputs[0].dtype)


def constant_of(graph: Graph, x: Value) -> np.ndarray | None:
    content = graph.constants.get(x)
    if content is None or isinstance(content, jax.core.Tracer):
        return None
    is_readable = getattr(content, "is_fully_addressable", True)
    is_number = not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)
    return np.asarray(content).astype(x.dtype, copy=False) if is_readable and is_number else None


def flat_values(graph: Graph, x: Value, given: Mapping[Value, np.ndarray]) -> np.ndarray | None:
    """`x` flattened, or one number if all of it is that. None if it is not known.

    `given` has vectors to take for some values. Only elementwise steps and reshapes may follow.
    """
    found: dict[Value, np.ndarray | None] = dict(given)

    def read(x: Value, depth: int) -> np.ndarray | None:
        if x not in found:
            found[x] = work_out(x, depth) if depth < DEEPEST else None
        return found[x]

    def work_out(x: Value, depth: int) -> np.ndarray | None:
        if (op := graph.sources.get(x)) is None or op.name == "iota":
            is_line = op and x.size == x.shape[op.params["dimension"]]
            own = np.arange(x.size).astype(x.dtype) if is_line else constant_of(graph, x)
            if own is None or (given and x.size != 1):  # It would not be in `given`'s order.
                return None
            return own.reshape(() if x.size == 1 else -1)
        is_view = op.name in (*UNCHANGED, "broadcast_in_dim", "transpose", "slice") or keeps_order(
            op
        )
        if not is_view and op.name not in FUNCTIONS:
            return None
        operands = []
        for y in op.inputs:
            own = read(y, depth + 1)
            if own is None or (own.ndim and (y.size != x.size or op.name == "transpose")):
                return None
            operands.append(own)
        return operands[0] if is_view else computed(op, *operands)

    return read(x, 0)


def number_of(graph: Graph, x: Value) -> float | None:
    """What every element of `x` is known to be."""
    values = flat_values(graph, x, {})
    return None if values is None or values.ndim or np.iscomplexobj(values) else float(values)


def scaling_of(graph: Graph, op: Op) -> tuple[Value, float] | None:
    """The operand, and the factor, of a product or quotient with a known number."""
    if op.name not in ("mul", "div"):
        return None
    a, b = op.inputs
    if number := number_of(graph, b):
        return a, number if op.name == "mul" else 1 / number
    return (b, number) if op.name == "mul" and (number := number_of(graph, a)) else None
