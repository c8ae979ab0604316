"""A scan over stacked weights becomes `jshard.run_layers`, and so do a Python loop's blocks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jshard.ir.program import Checkpoint, Loop, Op, Program, Value, are_alike
from jshard.nn.activations import split_sequence
from jshard.nn.layers import gains_from_interleaving, run_layers
from jshard.recognition.graph import Graph, is_cast
from jshard.recognition.halving import halved
from jshard.recognition.notes import label
from jshard.recognition.unrolled import Blocks, is_key
from jshard.sharding.scope import Scope


def needs_layers(scope: Scope) -> bool:
    return _decides_remat(scope) or bool(scope.axes.stages)


def from_scan(graph: Graph, op: Op, scope: Scope) -> list[Op]:
    """What takes its place, which is nothing unless it is a loop over layers that would gain."""
    loop = op.run
    if not isinstance(loop, Loop) or loop.reverse or loop.length < 2 or op.has_effects:
        return []
    body, inputs, outputs = loop.body.copy(), [*op.inputs], [*op.outputs]
    for i in range(loop.first_stack, len(inputs)):  # A stack is cast a layer at a time.
        while (cast := graph.producers.get(inputs[i])) and is_cast(cast):
            inputs[i], layer = cast.inputs[0], Value(body.inputs[i].shape, cast.inputs[0].dtype)
            body.ops.insert(0, dataclasses.replace(cast, inputs=[layer], outputs=[body.inputs[i]]))
            body.inputs[i] = layer
    count, end = loop.constant_count, loop.first_stack
    has_matrices = any(x in graph.weights and len(x.shape) > 2 for x in inputs[end:])
    if not has_matrices or graph.activations.isdisjoint(inputs[count:end]):
        return []
    before = _set_keys_apart(loop, body, inputs, outputs) if scope.axes.stages else []
    body.inputs = [*body.inputs[count:], *body.inputs[:count]]
    last, aux = outputs[: loop.carry_count], [*outputs[loop.carry_count :]]
    blocks = Blocks([body], inputs[count:end], last, [inputs[end:]], [inputs[:count]], [[*aux]])
    layers = _Layers(graph, blocks, scope, is_stack=True)
    # Otherwise it gains the policy that `run_layers` has for a stack.
    is_tuned = _checkpoints(body) or loop.unroll != 1
    return [] if is_tuned and not layers.is_needed else [*before, layers.as_op(op)]


def from_blocks(graph: Graph, blocks: Blocks, scope: Scope) -> Op | None:
    layers = _Layers(graph, blocks, scope, is_stack=False)
    return layers.as_op(blocks.bodies[0].ops[0]) if layers.is_needed else None


class _Layers:
    def __init__(self, graph: Graph, blocks: Blocks, scope: Scope, *, is_stack: bool) -> None:
        self._blocks, self._is_stack, self._rows = blocks, is_stack, graph.rows
        bodies, shared, self._kinds = blocks.bodies, blocks.shared, list[int]()
        self._remat = _remat(bodies, scope)
        for i, body in enumerate(bodies):
            alike = (j for j in dict.fromkeys(self._kinds) if shared[j] == shared[i])
            self._kinds.append(next((j for j in alike if are_alike(bodies[j], body)), i))
        calls = (op for body in bodies for op in _every_op(body) if op.name == "attention")
        self._lengths = {op.params["length"] for op in calls}

        # What each example has of its own, such as its documents, goes with it through the layers.
        read = dict.fromkeys(x for own in shared for x in own)
        self._by_row = [x for x in read if x.shape[:1] == (graph.rows,) and x in graph.activations]
        is_possible = (
            self._lengths and not any(blocks.aux) and gains_from_interleaving(scope, [graph.rows])
        )
        is_possible = is_possible and all(x.shape[:1] == (graph.rows,) for x in blocks.first)
        self._halves = {i: self._halved(i) for i in set(self._kinds) if is_possible}
        if not (self._halves and all(self._halves.values())):
            self._halves, self._by_row = {}, []
        self.is_needed = needs_layers(scope) or bool(self._halves)

    def as_op(self, source: Op) -> Op:
        blocks = self._blocks
        read = (x for xs in (*blocks.own, *blocks.shared) for x in xs)
        inputs, name = list(dict.fromkeys([*blocks.first, *read])), label("layers", source)

        def run(*arrays: jax.Array) -> list[jax.Array]:
            return self._run(dict(zip(inputs, arrays, strict=True)), name)

        outputs = [*blocks.last, *(x for own in blocks.aux for x in own if x)]
        return Op("layers", inputs, outputs, run, {"run": run})

    def _halved(self, kind: int) -> Program | None:
        blocks, body = self._blocks, self._blocks.bodies[kind]
        given = {
            x
            for x, y in zip(body.inputs[::-1], blocks.shared[kind][::-1], strict=False)
            if y in self._by_row
        }
        count = len(blocks.first)
        return halved(body, {*body.inputs[:count], *given}, self._rows, count)

    def _run(self, values: dict[Value, Any], name: str) -> list[jax.Array]:
        blocks, count = self._blocks, len(self._blocks.first)

        def block(layer: Any, carry: Any, kind: int = 0) -> Any:
            known = values | dict(zip(self._by_row, carry[count:], strict=True))
            is_half = self._halves and len(carry[0]) < self._rows
            body: Any = self._halves[kind] if is_half else blocks.bodies[kind]
            with jax.named_scope(name):
                results = body(*carry[:count], *layer, *(known[x] for x in blocks.shared[kind]))
            return (*map(self._laid_out, results[:count]), *carry[count:]), results[count:] or None

        layers: Any = [tuple(values[x] for x in own) for own in blocks.own]
        carry, aux = run_layers(
            block,
            layers[0] if self._is_stack else layers,
            tuple(values[x] for x in (*blocks.first, *self._by_row)),
            remat=self._remat,
            independent_rows=bool(self._halves),
            trace_once=True,
            kinds=None if self._is_stack else self._kinds,
            has_aux=True,
        )
        places = ((i, j) for i, own in enumerate(blocks.aux) for j, x in enumerate(own) if x)
        return [*carry[:count], *(aux[j] if self._is_stack else aux[j][i] for i, j in places)]

    def _laid_out(self, x: Any) -> jax.Array:
        x = jnp.asarray(x)
        return split_sequence(x) if x.ndim == 3 and x.shape[1] in self._lengths else x


def _decides_remat(scope: Scope) -> bool:
    return scope.remat not in (None, "none") or scope.offloads_activations


def _remat(bodies: Sequence[Program], scope: Scope) -> str | None:
    """The plan's policy takes the place of the model's own. With none, the model's stands."""
    checkpoints = [op for body in bodies for op in _checkpoints(body)]
    if not _decides_remat(scope):
        return "none" if checkpoints else None
    for op in checkpoints:
        op.run = dataclasses.replace(op.run, is_applied=False)
    return None


def _checkpoints(body: Program) -> list[Any]:
    """Those inside a loop of its own, as over chunks, serve that loop."""
    own = [op for op in body.ops if isinstance(op.run, Checkpoint)]
    return [x for op in own for x in (op, *_checkpoints(op.run.body))]  # type: ignore[attr-defined]


def _every_op(body: Program) -> list[Op]:
    inner = (op.run.body for op in body.ops if isinstance(op.run, Loop | Checkpoint))
    return [*body.ops, *(op for x in inner for op in _every_op(x))]


def _set_keys_apart(loop: Loop, body: Program, inputs: list[Value], outputs: list[Value]) -> Any:
    """A loop of its own for what needs no carry: random keys, and results such as their counts.

    A pipeline has several microbatches in flight, so the layers cannot count their own draws.
    """
    carries = range(loop.constant_count, loop.first_stack)
    carried = body.following(body.inputs[i] for i in carries)
    keys = [x for op in body.ops for x in op.outputs if is_key(x) and x not in carried]
    early = [i for i, x in enumerate(body.outputs) if i >= loop.carry_count and x not in carried]
    if not keys and not early:
        return []
    given, stacks = (
        [x for i, x in enumerate(xs) if i not in carries] for xs in (body.inputs, inputs)
    )
    apart = body.part(given, [*keys, *(body.outputs[i] for i in early)])
    made = [Value((loop.length, *x.shape), x.dtype) for x in keys]
    run = dataclasses.replace(loop, body=apart, carry_count=0)
    op = Op("scan", stacks, [*made, *(outputs[i] for i in early)], run)
    outputs[:], results = (
        [x for i, x in enumerate(xs) if i not in early] for xs in (outputs, body.outputs)
    )
    rest = body.part([*body.inputs, *keys], results)
    read = {*results, *(x for inner in rest.ops for x in inner.inputs)}
    kept = [i for i, x in enumerate(rest.inputs) if i < loop.first_stack or x in read]
    body.inputs, inputs[:] = ([xs[i] for i in kept] for xs in (rest.inputs, [*inputs, *made]))
    body.ops, body.outputs = rest.ops, results
    return [op]
