"""A scan over stacked weights becomes `jshard.run_layers`, and so do a Python loop's blocks."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jshard.ir.program import Checkpoint, Loop, Op, Program, Value, are_alike
from jshard.nn.activations import split_sequence
from jshard.nn.layers import run_layers
from jshard.recognition.graph import Graph, is_cast
from jshard.recognition.notes import label
from jshard.recognition.unrolled import Blocks, is_key
from jshard.sharding.scope import Scope


def needs_layers(scope: Scope) -> bool:
    return _decides_remat(scope) or bool(scope.axes.stages)


def from_scan(graph: Graph, op: Op, weights: Collection[Value], scope: Scope) -> list[Op]:
    """What takes its place, which is nothing unless it is a loop over layers that would gain."""
    loop = op.run
    if not isinstance(loop, Loop) or loop.reverse or loop.length < 2 or op.has_effects:
        return []
    body, inputs, carries = loop.body.copy(), [*op.inputs], loop.carry_count
    for i in range(loop.first_stack, len(inputs)):  # A stack is cast a layer at a time.
        while (cast := graph.producers.get(inputs[i])) and is_cast(cast):
            inputs[i], layer = cast.inputs[0], Value(body.inputs[i].shape, cast.inputs[0].dtype)
            body.ops.insert(0, dataclasses.replace(cast, inputs=[layer], outputs=[body.inputs[i]]))
            body.inputs[i] = layer
    has_matrices = any(x in weights and len(x.shape) > 2 for x in inputs[loop.first_stack :])
    is_carried = not graph.activations.isdisjoint(inputs[loop.constant_count : loop.first_stack])
    is_as_wanted = not needs_layers(scope) and (_checkpoints(body) or loop.unroll != 1)
    if not has_matrices or not is_carried or is_as_wanted:
        return []
    outputs = [*op.outputs]
    before = _set_keys_apart(loop, body, inputs, outputs) if scope.axes.stages else []
    remat = _remat([body], scope)
    block = _Block([body], carries, label("layers", op))

    def run(*arrays: jax.Array) -> list[jax.Array]:
        def step(layer: Any, x: Any) -> Any:
            return block(0, *arrays[: loop.constant_count], *x, *layer)

        x, stack = arrays[loop.constant_count : loop.first_stack], arrays[loop.first_stack :]
        x, aux = run_layers(step, stack, x, remat=remat, has_aux=True)
        return [*x, *(aux or ())]

    return [*before, Op("layers", inputs, outputs, run, {"run": run})]


def from_blocks(blocks: Blocks, scope: Scope) -> Op:
    count = len(blocks.first)
    remat, kinds = _remat(blocks.bodies, scope), list[int]()
    for i, body in enumerate(blocks.bodies):
        alike = (j for j in dict.fromkeys(kinds) if blocks.shared[j] == blocks.shared[i])
        kinds.append(next((j for j in alike if are_alike(blocks.bodies[j], body)), i))
    block = _Block(blocks.bodies, count, label("layers", blocks.bodies[0].ops[0]))
    read = (x for xs in (*blocks.own, *blocks.shared) for x in xs)
    inputs = list(dict.fromkeys([*blocks.first, *read]))
    places = [(i, j) for i, own in enumerate(blocks.aux) for j, x in enumerate(own) if x]

    def run(*arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip(inputs, arrays, strict=True))

        def step(layer: Any, x: Any, kind: int) -> Any:
            return block(kind, *x, *layer, *(values[y] for y in blocks.shared[kind]))

        layers = [tuple(values[x] for x in own) for own in blocks.own]
        x = tuple(values[y] for y in blocks.first)
        x, aux = run_layers(
            step, layers, x, remat=remat, kinds=kinds, trace_once=True, has_aux=True
        )
        return [*x, *(aux[j][i] for i, j in places)]

    aux = [x for own in blocks.aux for x in own if x]
    return Op("layers", inputs, [*blocks.last, *aux], run, {"run": run})


class _Block:
    """A body's first results are what it passes on."""

    def __init__(self, bodies: Sequence[Program], carries: int, name: str) -> None:
        self._bodies, self._carries, self._name = bodies, carries, name
        calls = (op for body in bodies for op in _every_op(body) if op.name == "attention")
        self._lengths = {op.params["length"] for op in calls}

    def __call__(self, kind: int, *arrays: jax.Array) -> tuple[Any, Any]:
        with jax.named_scope(self._name):
            results = self._bodies[kind](*arrays)
        carried = (jnp.asarray(x) for x in results[: self._carries])
        x = (
            split_sequence(y) if y.ndim == 3 and y.shape[1] in self._lengths else y for y in carried
        )
        return tuple(x), results[self._carries :] or None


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
