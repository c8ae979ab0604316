"""The loop over a model's layers, unrolled or scanned, with the plan's remat policy."""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jshard.ir.marks import LAYER, RESTACK, UNSTACK, marked
from jshard.nn.layer_scans import Step, scan_layers
from jshard.nn.layer_state import Written, watching, write
from jshard.sharding.microbatches import microbatch
from jshard.sharding.remat import (
    INPUT_NAME,
    REMAT_POLICIES,
    check_remat,
    offloading,
    remat_by_layer,
)
from jshard.sharding.scope import Scope, current_scope
from jshard.utils.errors import ShardingError
from jshard.utils.statics import Statics, split_arrays
from jshard.utils.trees import PyTree

Carry = TypeVar("Carry")


def run_layers(
    block: Callable[..., Carry],
    layers: PyTree,
    x: Carry,
    *,
    remat: str | None = None,
    independent_rows: bool = False,
    trace_once: bool = False,
    kinds: Sequence[Hashable] | None = None,
) -> Carry:
    """Compute `x = block(layer, x)` for each layer in turn.

    A list of layers is unrolled. Anything else is a stack, a pytree whose leaves have a leading
    layer axis, and is scanned. Under a plan, weights are gathered ahead of their layer either way,
    and a `stage` axis makes a pipeline of the layers.

    `remat` (activation checkpointing) defaults to the plan's. Failing that a list saves everything,
    and a stack its matmuls' outputs, since a scan has to copy all that it saves. What `block`
    writes to a layer's NNX variables is kept, and so is what it sows. A stack's sown values get a
    leading layer axis.

    `independent_rows` promises that the first dimension of `x` is the batch, and that `block`
    treats each example alone. Under tensor or expert parallelism two half-batches are then
    interleaved, so that one's collectives hide behind the other's matmuls.

    `trace_once` promises that `block` has no Python side effects. Like layers of a list then share
    one trace, as a stack's do, which shortens every start.

    `kinds` has a static value for each layer, such as its window, which `block` gets as a third
    argument. A stack whose kinds repeat is scanned a whole period at a time.
    """
    check_remat(remat)
    scope = current_scope()
    if independent_rows and scope and _gains_from_interleaving(scope, x):
        with contextlib.suppress(_Sows):  # Each half would sow a value of its own.
            return _interleaved(block, layers, x, remat=remat, trace_once=trace_once, kinds=kinds)
    is_list = isinstance(layers, list | nnx.List)
    is_pipelined = bool(scope and scope.axes.stages)
    offloads = bool(scope and scope.offloads_activations)
    default = "full" if offloads else "none" if is_list and not is_pipelined else "matmuls"
    depth = len(layers) if is_list else _depth(layers)
    if kinds is not None and len(kinds) != depth:
        raise ShardingError(f"kinds= has {len(kinds)} entries, and there are {depth} layers.")

    @functools.cache
    def step_of(remat: str, *kind: Hashable) -> Step:
        def body(x: Carry, layer: PyTree) -> tuple[Carry, Written]:
            written = watching(layer)
            return block(layer, jax.tree.map(_named_input, x) if offloads else x, *kind), written()

        if (policy := REMAT_POLICIES[remat]) is None:
            return body
        policy = offloading(policy) if offloads else policy
        prevent_cse = is_list and not is_pipelined

        def step(x: Carry, layer: PyTree) -> tuple[Carry, Written]:
            # A new function each time, or JAX would run an earlier layer's trace.
            arrays, statics = split_arrays(layer)
            run = functools.partial(_with_statics, body, statics)
            return jax.checkpoint(run, policy=policy, prevent_cse=prevent_cse)(arrays, x)

        return step

    runs = remat_by_layer(remat or (scope.remat if scope else None), default, depth)
    remats = [name for name, count in runs for _ in range(count)]
    steps = list(map(step_of, remats) if kinds is None else map(step_of, remats, kinds))
    if not steps:
        return x
    if is_pipelined:
        run = functools.partial(_run_marked, block, layers, is_list=is_list, trace_once=trace_once)
        try:
            return run(_wrapped(_refusing_to_sow, steps), x)
        except _Sows as first:
            shapes = first.args[0]
        return _carrying_sown(run, steps, layers, x, shapes)
    if not is_list:
        return scan_layers(steps, layers, x)
    if scope and trace_once:
        steps = _wrapped(_traced_once, steps)
    for step, layer in zip(steps, layers, strict=True):
        x, written = step(x, layer)
        write(layer, written)
    return x


def _wrapped(wrap: Callable[[Step], Step], steps: list[Step]) -> list[Step]:
    """Layers that shared a step still do, and so share its trace."""
    return list(map(functools.cache(wrap), steps))


class _Sows(Exception):
    """A block has added to its layer's variables. It carries their shapes."""


def _interleaved(block: Any, layers: PyTree, x: Carry, **options: Any) -> Carry:
    def both(layer: PyTree, xs: list[Carry], *kind: Hashable) -> list[Carry]:
        own = jax.tree.map(lambda leaf: leaf, layer)
        written = watching(own)
        xs = [block(own, x, *kind) for x in xs]
        if (found := written()).sown:
            raise _Sows
        write(layer, found)
        return xs

    halves = run_layers(both, layers, [microbatch(x, i, 2) for i in range(2)], **options)
    return jax.tree.map(lambda *xs: jnp.stack(xs, 1).reshape(-1, *xs[0].shape[1:]), *halves)


def _refusing_to_sow(step: Step) -> Step:
    def checked(x: Any, layer: PyTree) -> tuple[Any, Written]:
        x, written = step(x, layer)
        if written.sown:
            raise _Sows(
                jax.tree.map(
                    lambda y: jax.ShapeDtypeStruct(jnp.shape(y), jnp.result_type(y)), written.sown
                )
            )
        return x, written

    return checked


def _carrying_sown(run: Any, steps: list[Step], layers: PyTree, x: Carry, shapes: PyTree) -> Carry:
    """Only the carry passes from stage to stage, so what is sown moves through it as in a queue."""
    expected: Any = jax.tree.structure(shapes)

    def pushing(step: Step) -> Step:
        def pushed(carry: Any, layer: PyTree) -> tuple[Any, Written]:
            y, written = step(carry[0], layer)
            if expected != jax.tree.structure(written.sown):
                raise ShardingError("In a pipeline, every layer must sow the same values.")
            queue = jax.tree.map(
                lambda old, new: jnp.concatenate([old[1:], jnp.asarray(new)[None]]),
                carry[1],
                written.sown,
            )
            return (y, queue), written._replace(sown={})

        return pushed

    empty = jax.tree.map(lambda s: jnp.zeros((len(steps), *s.shape), s.dtype), shapes)
    x, sown = run(_wrapped(pushing, steps), (x, empty))
    if not isinstance(layers, list | nnx.List):
        write(layers, Written({}, sown))
        return x
    for i, layer in enumerate(layers):
        write(layer, Written({}, jax.tree.map(operator.itemgetter(i), sown)))
    return x


def _depth(stack: PyTree) -> int:
    shapes = {jnp.shape(x)[:1] for x in jax.tree.leaves(stack)}
    if len(shapes) != 1 or shapes == {()}:
        raise ShardingError(
            "run_layers takes a list of layers, or a stack whose arrays all have one leading "
            f"dimension of layers. This stack's arrays start with {sorted(shapes)}."
        )
    return shapes.pop()[0]


def _named_input(x: jax.Array) -> jax.Array:
    is_large = jnp.ndim(x) > 1 and jnp.issubdtype(x.dtype, jnp.inexact)
    return checkpoint_name(x, INPUT_NAME) if is_large else x


def _run_marked(
    block: Any, layers: PyTree, steps: list[Step], x: Carry, *, is_list: bool, trace_once: bool
) -> Carry:
    """Each layer as a call of its own, for the pipeline to find and hand to a stage."""
    each, kinds, calls, written = layers, list[Any](), dict[Any, Any](), []
    if not is_list:
        stacks, structure = jax.tree.flatten(layers)
        cut = [marked(jnp.unstack, UNSTACK)(stack) for stack in stacks]
        each = [jax.tree.unflatten(structure, own) for own in zip(*cut, strict=True)]
    for step, layer in zip(steps, each, strict=True):
        arrays, statics = split_arrays(layer)
        kind = jax.tree.structure(arrays), statics
        if kind not in kinds:
            kinds.append(kind)
        key = step, kinds.index(kind)
        if key not in calls or (is_list and not trace_once):
            name = re.sub(r"\W", "", f"{key[1]}{getattr(block, '__qualname__', '')}")
            run = functools.partial(_with_statics, step, statics)
            calls[key] = marked(run, LAYER, len(jax.tree.leaves(x)), name)
        x, changed = calls[key](arrays, x)
        write(layer, changed)
        written.append(changed)
    if not is_list:
        write(layers, jax.tree.map(lambda *own: marked(jnp.stack, RESTACK)(own), *written))
    return x


def _traced_once(step: Step) -> Step:
    kinds, calls = list[Statics](), []

    def shared(x: Any, layer: PyTree) -> tuple[Any, Written]:
        arrays, statics = split_arrays(layer)
        if statics not in kinds:
            kinds.append(statics)
            calls.append(jax.jit(functools.partial(_with_statics, step, statics)))
        return calls[kinds.index(statics)](arrays, x)

    return shared


def _with_statics(step: Step, statics: Statics, arrays: PyTree, x: Any) -> tuple[Any, Written]:
    return step(x, statics.merge(arrays))


def _gains_from_interleaving(scope: Scope, x: PyTree) -> bool:
    axes = scope.axes
    divides = all(len(y) % (2 * axes.batch_shards) == 0 for y in jax.tree.leaves(x))
    sends = axes.tensor or axes.experts
    return scope.overlap and bool(sends) and divides
