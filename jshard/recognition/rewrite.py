"""Run a function of a model's weights with all that is recognized in it replaced."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jshard.ir.program import Op, Program, Value, single
from jshard.ir.tracing import trace
from jshard.nn.activations import split_sequence
from jshard.nn.layers import LAYERS_NAME, gains_from_interleaving
from jshard.recognition.attention.matmuls import as_attention, looks_like_attention
from jshard.recognition.editing import assign, tidy
from jshard.recognition.experts.matmuls import as_experts, last_matmuls
from jshard.recognition.graph import Graph
from jshard.recognition.head import as_head, looks_like_head
from jshard.recognition.layers import from_blocks, from_scan, needs_layers
from jshard.recognition.notes import NearMiss, label, labelled
from jshard.recognition.rules import check_rules
from jshard.recognition.unrolled import Loops
from jshard.sharding.layout import ModelLayout
from jshard.sharding.scope import Scope, current_scope
from jshard.utils.trees import PyTree

Matcher = Callable[[Graph, Op], Op]


def recognized(
    function: Callable[..., PyTree], plan: ModelLayout, leaves: Any, batch: PyTree, *others: PyTree
) -> PyTree:
    """`function(leaves, batch, *others)`, which must be called inside a trace under `plan`."""
    scope = current_scope()
    if not plan.recognize or scope is None or jax.sharding.get_abstract_mesh().explicit_axes:
        return function(leaves, batch, *others)
    traced = trace(function, leaves, batch, *others)
    program = traced.program(keeps_marks=True, opens_checkpoints=True)
    tidy(program)
    weights = dict(zip(program.inputs, plan.placements, strict=False))
    examples = program.inputs[len(weights) :][: len(jax.tree.leaves(batch))]
    rows = next((x.shape[0] for x in examples if x.shape), 1) or 1

    def graph() -> Graph:
        return Graph(program, examples, weights, rows)

    found = _replace_operations(graph(), plan)
    tidy(program)
    if LAYERS_NAME not in traced.names:
        found += _replace_layers(graph, scope, "attention" in found)
    arrays = jax.tree.leaves((leaves, batch, *others))
    if not found:
        return traced.evaluate(*arrays)
    if "attention" in found:
        _split_sequences(program, examples, scope)
    return traced.unflatten(program(*arrays))


def _replace_operations(graph: Graph, plan: ModelLayout) -> list[str]:
    """The kinds of those that were replaced, and an empty one for each near miss."""
    found = [kind for body in graph.bodies() for kind in _replace_operations(body, plan)]
    replacements = []
    for kind, matcher, op, size in _candidates(graph):
        try:
            new = matcher(graph, op)
            check_rules(graph, plan, op, new)
        except NearMiss as miss:
            op.origin = labelled(op, label(kind, op, miss.reason, size))
            found.append("")
        else:
            new.origin, new.tracebacks = labelled(op, label(kind, op)), op.tracebacks
            replacements.append(new)
            found.append(kind)
    for new in replacements:
        assign(graph.program, new)
    return found


def _candidates(graph: Graph) -> Iterator[tuple[str, Matcher, Op, int]]:
    """Each with the bytes that it costs as written."""
    seen: set[Op] = set()
    for exponential in (op for op in graph.ops if op.name == "exp"):
        x = exponential.outputs[0]
        matmul = next(graph.earlier(x, "dot_general"), None)
        if matmul is None or matmul in seen or not x.size * matmul.inputs[0].size:
            continue
        is_summed = any(graph.later(x, "reduce_sum"))
        if is_summed and looks_like_attention(graph, matmul, exponential):
            yield "attention", as_attention, matmul, x.size * x.itemsize
        elif is_summed and looks_like_head(graph, matmul, exponential):
            yield "head", as_head, matmul, x.size * x.itemsize
        else:
            continue
        seen.add(matmul)
    for matmul in last_matmuls(graph):
        yield "experts", as_experts, matmul, matmul.inputs[0].size * matmul.inputs[0].itemsize


def _replace_layers(graph: Callable[[], Graph], scope: Scope, has_attention: bool) -> list[str]:
    found, first = [], graph()
    program = first.program
    for op in [*program.ops]:
        for new in from_scan(first, op, scope):
            assign(program, new)
            found.append("layers")
    tidy(program)
    is_wanted = needs_layers(scope) or (
        has_attention and gains_from_interleaving(scope, [first.rows])
    )
    while is_wanted and (blocks := Loops(current := graph()).largest()):
        if (loop := from_blocks(current, blocks, scope)) is None:
            break
        assign(program, loop)
        tidy(program)
        found.append("layers")
    return found


def _split_sequences(program: Program, examples: Sequence[Value], scope: Scope) -> None:
    """As the pass of that name does for a model with no constraints, which this one now has."""
    for x in examples if scope.axes.sequence else ():
        if len(x.shape) > 1 and x.shape[1] >= scope.axes.sequence_shards:
            given = program.inputs[program.inputs.index(x)] = Value(x.shape, x.dtype)
            program.ops.insert(0, single("sharding_constraint", [given], x, split_sequence))
