"""The loop over a model's layers, unrolled or scanned, with the plan's remat policy."""

import collections
import contextlib
import functools
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jshard.ir.marks import LAYER, RESTACK, UNSTACK, marked
from jshard.nn.layer_scans import Step, joined_aux, scan_layers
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

# Tells a trace that has its own loop over layers from one in which to look for a loop.
LAYERS_NAME = "jshard.layers"


def run_layers(
    block: Callable[..., Any],
    layers: PyTree,
    x: PyTree,
    *,
    remat: str | None = None,
    independent_rows: bool = False,
    trace_once: bool = False,
    kinds: Sequence[Hashable] | None = None,
    order: Sequence[Hashable] | None = None,
    has_aux: bool = False,
) -> Any:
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

    `order` is for layers whose weights differ in shape. `layers` is then a dict of stacks, and each
    layer in turn is the next one of the stack that `order` names.

    With `has_aux`, `block` returns `x, aux`, such as a loss or statistics of its own, and so does
    this, with a leading layer axis on each array of `aux`. `independent_rows` covers `aux` too.
    """
    check_remat(remat)
    if order is not None:
        _check_order(layers, order)
    options = {"remat": remat, "trace_once": trace_once, "kinds": kinds, "order": order}
    with_aux = _checked_pair(block) if has_aux else _with_no_aux(block)
    scope, found = current_scope(), None
    if scope:
        checkpoint_name(np.zeros(()), LAYERS_NAME)
    if independent_rows and scope and gains_from_interleaving(scope, map(len, jax.tree.leaves(x))):
        with contextlib.suppress(_Sows):  # Each half would sow a value of its own.
            found = _interleaved(with_aux, layers, x, **options)
    found = found or _run(with_aux, layers, x, **options)  # type: ignore[arg-type]
    return found if has_aux else found[0]


def _with_no_aux(block: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(block)(lambda *arguments: (block(*arguments), None))


def _checked_pair(block: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(block)
    def checked(*arguments: Any) -> Any:
        if not isinstance(result := block(*arguments), tuple) or len(result) != 2:
            raise ShardingError("With has_aux=True, block must return a pair: x, aux.")
        return result

    return checked


def _run(
    block: Callable[..., Any],
    layers: PyTree,
    x: PyTree,
    *,
    remat: str | None,
    trace_once: bool,
    kinds: Sequence[Hashable] | None,
    order: Sequence[Hashable] | None,
) -> tuple[Any, PyTree]:
    """`block` returns its carry and its `aux`."""
    scope, is_list = current_scope(), isinstance(layers, list | nnx.List)
    if not is_list and order is None:
        layers, order = {None: layers}, [None] * _depth(layers)
    is_pipelined = bool(scope and scope.axes.stages)
    offloads = bool(scope and scope.offloads_activations)
    default = "full" if offloads else "none" if is_list and not is_pipelined else "matmuls"
    depth = len(layers if order is None else order)
    if kinds is not None and len(kinds) != depth:
        raise ShardingError(f"kinds= has {len(kinds)} entries, and there are {depth} layers.")

    @functools.cache
    def step_of(remat: str, *kind: Hashable) -> Step:
        def body(x: Any, layer: PyTree) -> tuple[Any, Written]:
            written = watching(layer)
            x, aux = block(layer, jax.tree.map(_named_input, x) if offloads else x, *kind)
            return x, written()._replace(aux=aux)

        if (policy := REMAT_POLICIES[remat]) is None:
            return body
        policy = offloading(policy) if offloads else policy
        prevent_cse = is_list and not is_pipelined

        def step(x: Any, layer: PyTree) -> tuple[Any, Written]:
            # A new function each time, or JAX would run an earlier layer's trace.
            arrays, statics = split_arrays(layer)
            run = functools.partial(_with_statics, body, statics)
            return jax.checkpoint(run, policy=policy, prevent_cse=prevent_cse)(arrays, x)

        return step

    runs = remat_by_layer(remat or (scope.remat if scope else None), default, depth)
    remats = [name for name, count in runs for _ in range(count)]
    steps = list(map(step_of, remats) if kinds is None else map(step_of, remats, kinds))
    if not steps:
        return x, None
    if is_pipelined:
        run = functools.partial(_run_marked, block, layers, order, trace_once=trace_once)
        try:
            return run(_wrapped(_refusing_to_sow, steps), x), None
        except _Sows as first:
            shapes = first.args[0]
        x, (sown, aux) = _carrying_sown(run, steps, x, shapes)
        for layer, index in _parts(layers, order):
            write(layer, Written({}, jax.tree.map(operator.itemgetter(index), sown)))
        return x, aux
    if order is not None:
        return scan_layers(steps, {name: layers[name] for name in order}, order, x)
    if scope and trace_once:
        steps = _wrapped(_traced_once, steps)
    each = []
    for step, layer in zip(steps, layers, strict=True):
        x, written = step(x, layer)
        write(layer, written)
        each.append(written.aux)
    return x, joined_aux(lambda *own: jnp.stack(own), each)


def _parts(layers: PyTree, order: Sequence[Hashable] | None) -> list[tuple[PyTree, Any]]:
    """Each layer or stack, and which of all the layers it is."""
    if order is None:
        return [(layer, i) for i, layer in enumerate(layers)]
    return [
        (layers[name], np.flatnonzero([x == name for x in order])) for name in dict.fromkeys(order)
    ]


def _check_order(stacks: PyTree, order: Sequence[Hashable]) -> None:
    depths = (
        {name: _depth(x) for name, x in stacks.items()} if isinstance(stacks, Mapping) else None
    )
    if depths != (counts := dict(collections.Counter(order))):
        raise ShardingError(
            f"order= needs a dict of stacks with these numbers of layers: {counts}. It got "
            f"{depths or type(stacks).__name__}."
        )


def _wrapped(wrap: Callable[[Step], Step], steps: list[Step]) -> list[Step]:
    """Layers that shared a step still do, and so share its trace."""
    return list(map(functools.cache(wrap), steps))


class _Sows(Exception):
    """A block has added to its layer's variables, or has `aux`. It carries their shapes."""


def _interleaved(block: Any, layers: PyTree, x: PyTree, **options: Any) -> tuple[Any, PyTree]:
    def both(layer: PyTree, xs: list[PyTree], *kind: Hashable) -> tuple[list[PyTree], PyTree]:
        own = jax.tree.map(lambda leaf: leaf, layer)
        written = watching(own)
        ys, aux = zip(*(block(own, x, *kind) for x in xs), strict=True)
        rows = jax.tree.leaves(xs)[0].shape[:1]
        if (found := written()).sown or any(jnp.shape(y)[:1] != rows for y in jax.tree.leaves(aux)):
            raise _Sows
        write(layer, found)
        return list(ys), jax.tree.map(_of_halves, *aux)

    halves, aux = _run(both, layers, [microbatch(x, i, 2) for i in range(2)], **options)
    return jax.tree.map(_of_halves, *halves), aux


def _of_halves(*halves: jax.Array) -> jax.Array:
    return jnp.stack(halves, 1).reshape(-1, *halves[0].shape[1:])


def _refusing_to_sow(step: Step) -> Step:
    def checked(x: Any, layer: PyTree) -> tuple[Any, Written]:
        x, written = step(x, layer)
        if written.sown or written.aux is not None:
            raise _Sows(jax.eval_shape(lambda y: y, (written.sown, written.aux)))
        return x, written

    return checked


def _carrying_sown(run: Any, steps: list[Step], x: PyTree, shapes: PyTree) -> tuple[Any, PyTree]:
    """Only the carry passes from stage to stage, so what is sown moves through it as in a queue.

    The layers are its last dimension, so that a batch stays the first.
    """

    def pushing(step: Step) -> Step:
        def pushed(carry: Any, layer: PyTree) -> tuple[Any, Written]:
            y, written = step(carry[0], layer)
            new = written.sown, written.aux
            if jax.tree.structure(shapes) != jax.tree.structure(new):  # type: ignore[operator]
                raise ShardingError(
                    "In a pipeline, every layer must sow the same values, and return the same aux."
                )
            return (y, jax.tree.map(_pushed, carry[1], new)), Written(written.values, {})

        return pushed

    empty = jax.tree.map(lambda s: jnp.zeros((*s.shape, len(steps)), s.dtype), shapes)
    x, queues = run(_wrapped(pushing, steps), (x, empty))
    return x, jax.tree.map(lambda queue: jnp.moveaxis(queue, -1, 0), queues)


def _pushed(queue: jax.Array, new: jax.Array) -> jax.Array:
    return jnp.concatenate([queue[..., 1:], jnp.asarray(new, queue.dtype)[..., None]], -1)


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
    block: Any,
    layers: PyTree,
    order: Sequence[Hashable] | None,
    steps: list[Step],
    x: PyTree,
    *,
    trace_once: bool,
) -> PyTree:
    """Each layer as a call of its own, for the pipeline to find and hand to a stage."""
    each, kinds, calls, written = layers, list[Any](), dict[Any, Any](), []
    if order is not None:
        remaining = {name: _unstacked(layers[name]) for name in dict.fromkeys(order)}
        each = [next(remaining[name]) for name in order]
    for step, layer in zip(steps, each, strict=True):
        arrays, statics = split_arrays(layer)
        kind = jax.tree.structure(arrays), statics
        if kind not in kinds:
            kinds.append(kind)
        key = step, kinds.index(kind)
        if key not in calls or (order is None and not trace_once):
            name = re.sub(r"\W", "", f"{key[1]}{getattr(block, '__qualname__', '')}")
            run = functools.partial(_with_statics, step, statics)
            calls[key] = marked(run, LAYER, len(jax.tree.leaves(x)), name)
        x, changed = calls[key](arrays, x)
        write(layer, changed)
        written.append(changed)
    for stack, index in [] if order is None else _parts(layers, order):
        own = (written[i] for i in index)
        write(stack, jax.tree.map(lambda *xs: marked(jnp.stack, RESTACK)(xs), *own))
    return x


def _unstacked(stack: PyTree) -> Iterator[PyTree]:
    arrays, structure = jax.tree.flatten(stack)
    cut = [marked(jnp.unstack, UNSTACK)(array) for array in arrays]
    return (jax.tree.unflatten(structure, own) for own in zip(*cut, strict=True))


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


def gains_from_interleaving(scope: Scope, rows: Iterable[int]) -> bool:
    axes = scope.axes
    divides = all(count % (2 * axes.batch_shards) == 0 for count in rows)
    sends = axes.tensor or axes.experts
    return scope.overlap and bool(sends) and divides
