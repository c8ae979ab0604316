"""One body of a traced loss, with who makes and who reads each value."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any

import jax.numpy as jnp

from jshard.ir.primitives import ELEMENTWISE
from jshard.ir.program import Checkpoint, Loop, Op, Program, Value, single
from jshard.ir.tracing import inner_programs, jax_function_of
from jshard.recognition.views import Dims, contiguous, moved
from jshard.sharding.layout import Placement

# Their custom derivatives are the true ones, so their bodies say all that they do.
_TRANSPARENT = ("softmax", "logsumexp")
_PASSING = {*ELEMENTWISE, "add", "sub", "neg", "convert_element_type", "stop_gradient", "name"}
_PASSING |= {"transpose", "reshape", "squeeze", "slice", "broadcast_in_dim"}
_PASSING |= {"sharding_constraint", "reduce_sum"}
_FARTHEST = 48


class Graph:
    """`activations` are the inputs that depend on the batch, which has `rows` examples."""

    def __init__(
        self,
        program: Program,
        activations: Collection[Value],
        weights: Mapping[Value, Placement],
        rows: int,
    ) -> None:
        self.program, self.weights, self.rows = program, weights, rows
        self.activations = program.following(activations)
        self.constants: MutableMapping[Value, Any] = dict(program.constants)
        self.producers = {x: op for op in program.ops for x in op.outputs}
        # These reach into the bodies round this one, where a mask may have been made.
        self.sources: MutableMapping[Value, Op] = self.producers
        self.is_in_loop = False
        # These see inside JAX's own softmax and logsumexp.
        self.ops = [x for op in program.ops for x in self._opened(op)]
        self.positions = {op: i for i, op in enumerate(self.ops)}
        self._makers = {x: op for op in self.ops for x in op.outputs}
        self.readers: dict[Value, list[Op]] = collections.defaultdict(list)
        for op in self.ops:
            for x in dict.fromkeys(op.inputs):
                self.readers[x].append(op)
        self.outputs = set(program.outputs)

    def bodies(self) -> Iterator["Graph"]:
        for op in self.program.ops:
            if not isinstance(run := op.run, Loop | Checkpoint):
                continue
            pairs = list(zip(run.body.inputs, op.inputs, strict=True))
            activations = {x for x, outer in pairs if outer in self.activations}
            weights = {x: self.weights[outer] for x, outer in pairs if outer in self.weights}
            if isinstance(run, Loop):
                activations.update(run.body.inputs[run.constant_count : run.first_stack])
                pairs = pairs[: run.constant_count]
            inner = Graph(run.body, activations, weights, self.rows)
            copies = {x: single("copy", [outer], x, jnp.asarray) for x, outer in pairs}
            inner.sources = collections.ChainMap(inner.producers, copies, self.sources)
            inner.constants = collections.ChainMap(inner.constants, self.constants)
            inner.is_in_loop = self.is_in_loop or isinstance(run, Loop)
            yield inner

    def only_reader(self, x: Value) -> Op | None:
        readers = self.readers[x]
        is_only = len(readers) == 1 and readers[0].outputs and x not in self.outputs
        return readers[0] if is_only else None

    def view(self, x: Value, through: Callable[[Op], Value | None] | None = None) -> "View":
        """What `x` is a view of. `through` gives the operand of an elementwise step to skip."""
        chain: list[tuple[Op, Value]] = []
        while op := self.producers.get(x := chain[-1][1] if chain else x):
            is_view = bool(op.inputs) and moved(contiguous(op.inputs[0].shape), op) is not None
            operand = op.inputs[0] if is_view else through and through(op)
            if operand is None or not (is_view or operand.shape == x.shape):
                break
            chain.append((op, operand))
        while (view := _composed(x, chain)) is None:
            x = chain.pop()[0].outputs[0]
        return view

    def earlier(self, x: Value, name: str) -> Iterator[Op]:
        """Operations of that name that `x` comes from, by elementwise steps and views."""

        def step(x: Value) -> list[tuple[Op, list[Value]]]:
            op = self._makers.get(x)
            if op is None or op.name == "reduce_sum":
                return []
            return [(op, [y for y in op.inputs if y.size >= x.size])]

        return _search(x, name, step)

    def later(self, x: Value, name: str) -> Iterator[Op]:
        """The same in the other direction, and through sums too."""
        return _search(x, name, lambda x: [(op, op.outputs) for op in self.readers[x]])

    def _opened(self, op: Op) -> list[Op]:
        if not jax_function_of(op).strip("_").startswith(_TRANSPARENT):
            return [op]
        [body] = inner_programs(op)
        body = body.part(body.inputs, body.outputs)
        self.constants.update(body.constants)
        outer = dict(zip([*body.outputs, *body.inputs], [*op.outputs, *op.inputs], strict=True))
        for inner in body.ops:
            inner.inputs, inner.outputs = (
                [outer.get(x, x) for x in xs] for xs in (inner.inputs, inner.outputs)
            )
        return body.ops


@dataclasses.dataclass(frozen=True)
class View:
    source: Value
    dims: Dims
    skipped: tuple[Op, ...]


def _composed(source: Value, chain: list[tuple[Op, Value]]) -> View | None:
    dims, skipped = contiguous(source.shape), []
    for op, operand in reversed(chain):
        if moved(contiguous(operand.shape), op) is None:
            skipped.append(op)
        elif (after := moved(dims, op)) is None:
            return None
        else:
            dims = after
    return View(source, dims, tuple(skipped))


def _search(x: Value, name: str, step: Any) -> Iterator[Op]:
    queue = [x]
    for value in queue:
        for op, following in step(value):
            if op.name == name:
                yield op
            elif op.name in _PASSING and len(queue) < _FARTHEST:
                queue += [y for y in following if y not in queue]


def is_float(x: Value) -> bool:
    """Of the kinds that arithmetic is done in."""
    return x.dtype in (jnp.float16, jnp.bfloat16, jnp.float32)


def is_cast(op: Op) -> bool:
    return op.name == "convert_element_type" and all(map(is_float, (*op.inputs, *op.outputs)))


def converted(op: Op) -> Value | None:
    return op.inputs[0] if op.name == "convert_element_type" else None
