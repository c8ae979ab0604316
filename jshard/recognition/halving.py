"""The same block for half of the examples, if it can be shown to treat each one alone."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jshard.ir.primitives import ELEMENTWISE, factors_of
from jshard.ir.program import Checkpoint, Op, Program, Value
from jshard.ir.tracing import jax_function_of
from jshard.recognition.attention.masks import BATCH
from jshard.recognition.attention.matmuls import Attention
from jshard.recognition.views import Dims, Piece, contiguous, keeps_order, size_of

_KEEP_DIMENSIONS = ("name", "copy", "stop_gradient", "sharding_constraint", "relu")
# None of these has a size among its parameters, along a dimension that can be split.
_SIZELESS = {x for x in ELEMENTWISE if not x.startswith("random")} | {
    *("add", "sub", "neg", "convert_element_type", "dot_general", "transpose", "squeeze", "rev"),
    *("concatenate", "split", "pad", "stack", "unstack", "cumsum", "tile", "top_k", "argmax"),
    *("reduce_sum", "reduce_max", "reduce_min"),
}


class _Mixes(Exception):
    """Or may do."""


def halved(body: Program, given: set[Value], rows: int, carries: int) -> Program | None:
    """The inputs in `given`, and its first results, have the `rows` examples first."""
    half = _Half(body, dict.fromkeys(given, 0), rows)
    try:
        program = half.program()
    except _Mixes:
        return None
    return program if all(half.dims.get(x) == 0 for x in body.outputs[:carries]) else None


class _Half:
    """`dims` has the dimension that goes along the examples, for each value that is halved."""

    def __init__(self, body: Program, dims: Mapping[Value, int], rows: int) -> None:
        self._body, self.dims, self._rows = body, dict(dims), rows
        self._producers = {x: op for op in body.ops for x in op.outputs}

    def program(self) -> Program:
        ops = [
            op if self.dims.keys().isdisjoint(op.inputs) else self._op(op) for op in self._body.ops
        ]
        return dataclasses.replace(self._body, ops=ops)

    def _op(self, op: Op) -> Op:
        run: Any = op.run
        if isinstance(run, Checkpoint):
            pairs = zip(run.body.inputs, op.inputs, strict=True)
            inner = _Half(
                run.body, {x: self.dims[y] for x, y in pairs if y in self.dims}, self._rows
            )
            run = dataclasses.replace(run, body=inner.program())
            pairs = zip(op.outputs, run.body.outputs, strict=True)
            self.dims |= {x: inner.dims[y] for x, y in pairs if y in inner.dims}
        elif op.name == "attention":
            run = self._attention(op, op.params["run"])
        else:
            run = self._by_factors(op)
        return dataclasses.replace(op, run=run)

    def _by_factors(self, op: Op) -> Any:
        name = "relu" if jax_function_of(op) == "relu" else op.name
        first = next(i for i, x in enumerate(op.inputs) if x in self.dims)
        if name in _KEEP_DIMENSIONS:
            self.dims[op.outputs[0]] = self.dims[op.inputs[0]]
            return (lambda x: [jax.nn.relu(x)]) if name == "relu" else op.run
        factors = factors_of(op)
        factor = factors.operands[first][self.dims[op.inputs[first]]] if factors else None
        if not factors or factor is None or factors.is_summed(factor):
            raise _Mixes
        if factors.sizes[factor] % self._rows:
            raise _Mixes
        cuts = {}  # of operands that are the same for every example, and yet have one for each
        for i, (x, own) in enumerate(zip(op.inputs, factors.operands, strict=True)):
            dim = own.index(factor) if factor in own else None
            if x not in self.dims and dim is not None and self._is_even(x, dim):
                cuts[i] = dim
            elif self.dims.get(x) != dim:
                raise _Mixes
        self.dims |= {
            x: own.index(factor) for x, own in zip(op.outputs, factors.results, strict=True)
        }
        run = self._resized(op)
        return lambda *xs: run(
            *(_first_half(x, cuts[i]) if i in cuts else x for i, x in enumerate(xs))
        )

    def _is_even(self, x: Value, dim: int) -> bool:
        """Whether it is a broadcast along `dim`."""
        op = self._producers.get(x)
        if x.shape[dim] == 1 or not op:
            return x.shape[dim] == 1
        if op.name == "broadcast_in_dim":
            kept = op.params["broadcast_dimensions"]
            return dim not in kept or self._is_even(op.inputs[0], kept.index(dim))
        is_in_place = op.name == "convert_element_type" or keeps_order(op)
        is_in_place = is_in_place and op.inputs[0].shape[: dim + 1] == x.shape[: dim + 1]
        return is_in_place and self._is_even(op.inputs[0], dim)

    def _resized(self, op: Op) -> Any:
        params, result = op.params, op.outputs[0]
        shape = _half_of(result.shape, self.dims[result])
        if op.name in _SIZELESS or (op.name == "gather" and op.inputs[0] not in self.dims):
            return op.run
        if op.name == "reshape" and params["dimensions"] is None:
            return lambda x: [jnp.reshape(x, shape)]
        if op.name == "broadcast_in_dim":
            return lambda x: [jax.lax.broadcast_in_dim(x, shape, params["broadcast_dimensions"])]
        if op.name == "slice":
            limits = _half_of(params["limit_indices"], self.dims[result])
            return lambda x: [jax.lax.slice(x, params["start_indices"], limits, params["strides"])]
        raise _Mixes

    def _attention(self, op: Op, run: Attention) -> Any:
        masks = (*run.visibility.documents, *run.visibility.kept)
        wanted = [
            next((i for i, at in enumerate(x.index) if at.axis == BATCH), None) for x in masks
        ]
        arrays = zip((*op.inputs[:3], *op.outputs), (*run.views, run.out), strict=True)
        is_first = all(
            size_of(dims[0]) == self._rows
            and x.shape[0] % self._rows == 0
            and dims[0] == contiguous([self._rows, x.size // self._rows])[0]
            for x, dims in arrays
        )
        if not is_first or [self.dims.get(x) for x in op.inputs] != [0, 0, 0, *wanted]:
            raise _Mixes
        self.dims[op.outputs[0]] = 0
        result = jax.ShapeDtypeStruct(_half_of(run.result.shape, 0), run.result.dtype)
        views = tuple(map(_with_half_batch, run.views))
        half = dataclasses.replace(run, views=views, out=_with_half_batch(run.out), result=result)
        return lambda *arrays: [half(*arrays)]


def _with_half_batch(dims: Dims) -> Dims:
    [(size, stride)] = dims[0]
    return ((Piece(size // 2, stride),) if size > 2 else (), *dims[1:])


def _half_of(shape: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return (*shape[:dim], shape[dim] // 2, *shape[dim + 1 :])


def _first_half(x: jax.Array, dim: int) -> jax.Array:
    return jax.lax.slice_in_dim(x, 0, x.shape[dim] // 2, axis=dim)
