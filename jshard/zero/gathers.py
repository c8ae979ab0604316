"""Fetch each weight shortly before it is used.

A gather takes its shard through a barrier that also holds an activation a few matmuls earlier. It
cannot start before then, which bounds the memory, and XLA's scheduler hides it behind the matmuls
between. In a scan the first few gathers of a layer are made by the turn before, and carried.
"""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from jshard.zero.program import Loop, Op, Program, Value, barrier, main_input, single
from jshard.zero.weights import Weight

# These only re-read a weight, so they are done again after each gather rather than kept.
_VIEWS = frozenset(
    {
        "broadcast_in_dim",
        "convert_element_type",
        "copy",
        "name",
        "reduce_precision",
        "reshape",
        "squeeze",
        "stop_gradient",
        "transpose",
    }
)
# A gather may start this many weights early; more if it is larger than those together.
_LEAD = 2


@dataclasses.dataclass(frozen=True)
class _Source:
    """Where a weight comes from: a stored array, or the layer at `index` of a stored stack."""

    weight: Weight
    master: Value
    index: Value | None = None

    def fetch(self, target: Value, anchor: Value | None) -> tuple[list[Op], Op]:
        """What to run where `anchor` is at hand, and the gather that waits for it."""
        inputs = [self.master] if self.index is None else [self.master, self.index]
        release = []
        if anchor is not None:
            # Holding the index, not the slice, lets the slice fuse with the cast.
            held, inputs[-1] = inputs[-1], Value()
            release = [barrier([anchor, held], [anchor, inputs[-1]])]
        return release, single("gather", inputs, target, self._gather)

    def _gather(self, master: jax.Array, index: jax.Array | None = None) -> jax.Array:
        if index is not None:
            master = jax.lax.dynamic_index_in_dim(master, index, keepdims=False)
        return self.weight.gather(master)


@dataclasses.dataclass(frozen=True)
class _Visit:
    """A run of nearby uses of one weight, which one gather serves."""

    value: Value
    source: _Source
    first: int  # the position of its first use
    anchor: Value | None  # the activation that it meets there


def place_gathers(
    program: Program, weights: Mapping[int, Weight], *, free: bool, overlap: bool
) -> None:
    """Rewrite `program` to take the inputs in `weights` as they are stored.

    With `free`, a weight that lies unused for long is dropped and gathered a second time.
    """
    sources, eager = {}, []
    for index, weight in weights.items():
        value = program.inputs[index]
        source = _Source(weight, Value(value.shape))
        program.inputs[index] = source.master
        if weight.is_gathered and not weight.is_small:
            sources[value] = source
        else:
            eager.append(source.fetch(value, None)[1])
    _drop_annotations(program, {op.outputs[0] for op in eager} | sources.keys())

    views = _lift_views(program, sources)
    eager += _enter_loops(program, sources, views, free=free, overlap=overlap)
    visits = _visits(program, sources, views, free=free)
    added: dict[int, list[Op]] = collections.defaultdict(list)
    gathers = {}
    for i, visit in enumerate(visits):
        early = _lead(visits[:i], visit) if overlap else visit
        release, gathers[visit] = visit.source.fetch(visit.value, early.anchor if early else None)
        added[early.first if early else 0] += release
    _insert(program, added, gathers, views)
    program.ops[:0] = eager


def _drop_annotations(program: Program, weights: set[Value]) -> None:
    """A Linen box constrains its weight when opened, which would fight the plan."""
    for op in program.ops:
        if op.name == "sharding_constraint" and op.inputs[0] in weights:
            op.name, op.run = "copy", lambda x: [x]
        elif op.name == "barrier" or isinstance(op.run, Loop):
            inner = op.run.body.inputs if isinstance(op.run, Loop) else op.outputs
            weights |= {y for x, y in zip(op.inputs, inner, strict=True) if x in weights}
            if isinstance(op.run, Loop):
                _drop_annotations(op.run.body, weights)


def _lift_views(program: Program, sources: Mapping[Value, _Source]) -> dict[Value, Op]:
    """Take out the operations that only re-read a weight, and return them by their result."""
    views: dict[Value, Op] = {}
    kept = []
    for op in program.ops:
        is_weight = [x in sources or x in views for x in op.inputs]
        if op.name in _VIEWS and is_weight == [True]:
            views[op.outputs[0]] = op
            continue
        if op.name == "barrier" and any(is_weight):  # Remat's fence would hold them gathered.
            pairs = list(zip(op.inputs, op.outputs, is_weight, strict=True))
            for x, y, flag in pairs:
                if flag and x is not y:
                    views[y] = single("alias", [x], y, lambda x: x)
            op.inputs = [x for x, _, flag in pairs if not flag]
            op.outputs = [y for _, y, flag in pairs if not flag]
        kept.append(op)
    program.ops = kept
    return views


def _origin(value: Value, views: Mapping[Value, Op]) -> tuple[Value, list[Op]]:
    """The value that `value` is a view of, and the operations that lead from it."""
    steps: list[Op] = []
    while value in views:
        steps.insert(0, views[value])
        value = views[value].inputs[0]
    return value, steps


def _visits(
    program: Program, sources: Mapping[Value, _Source], views: Mapping[Value, Op], *, free: bool
) -> list[_Visit]:
    uses: dict[Value, list[int]] = collections.defaultdict(list)
    work = [0]  # How much has been done with weights before each position.
    assigned: set[Value] = set()
    for position, op in enumerate([*program.ops, Op("return", program.outputs, [], list)]):
        used = [x for x in (_origin(x, views)[0] for x in op.inputs) if x in sources]
        for value in used:
            if value not in assigned:
                uses[value].append(position)
        assigned.update(op.outputs)  # A loop has left the whole stack, gathered.
        work.append(work[-1] + len(used) + (2 * _LEAD + 1) * isinstance(op.run, Loop))

    visits = []
    ignored = {*sources, *views, *program.constants}
    for value, positions in uses.items():
        firsts = positions[:1]
        idle = [(work[b] - work[a + 1], b) for a, b in itertools.pairwise(positions)]
        if free and idle and max(idle)[0] > _LEAD:
            firsts.append(max(idle)[1])
        for first in firsts:
            anchor = main_input(program.ops[first], ignored) if first < len(program.ops) else None
            visits.append(_Visit(value, sources[value], first, anchor))
    return sorted(visits, key=lambda visit: visit.first)


def _lead(earlier: Sequence[_Visit], visit: _Visit) -> _Visit | None:
    """The visit at whose start `visit`'s gather may begin, or None if that is before them all."""
    covered, passed = 0, 0
    for other in reversed(earlier):
        if other.first == visit.first:
            continue
        covered, passed = covered + other.source.weight.used_bytes, passed + 1
        if other.anchor and passed >= _LEAD and covered >= visit.source.weight.used_bytes:
            return other
    return None


def _insert(
    program: Program,
    added: dict[int, list[Op]],
    gathers: Mapping[_Visit, Op],
    views: Mapping[Value, Op],
) -> None:
    """Put each gather ahead of its first use, and each view ahead of every use."""
    for visit, gather in gathers.items():
        added[visit.first].append(gather)
    for position, inputs in enumerate([*(op.inputs for op in program.ops), program.outputs]):
        added[position] += [step for x in inputs for step in _origin(x, views)[1]]
    program.insert(added)


def _enter_loops(
    program: Program,
    sources: dict[Value, _Source],
    views: Mapping[Value, Op],
    *,
    free: bool,
    overlap: bool,
) -> list[Op]:
    """Have each scan over stored stacks gather their layers itself. Returns what must run first."""
    preamble = []
    whole: set[Value] = set()  # Stacks that are gathered already.
    stored = dict(sources)
    for op in program.ops:
        origins = [_origin(x, views) for x in op.inputs]
        stacks = {}
        if isinstance(op.run, Loop) and op.run.length:
            for slot in range(op.run.first_stack, len(op.inputs)):
                value, steps = origins[slot]
                is_plain = all(step.name in ("alias", "copy", "name") for step in steps)
                if (
                    is_plain
                    and value in stored
                    and value not in whole
                    and stored[value].weight.layer
                ):
                    stacks[slot] = value
        if not free:
            whole.update(value for value, _ in origins)
        if stacks:
            preamble += _gather_in_loop(op, stacks, sources, keep=not free, overlap=overlap)
    return preamble


def _gather_in_loop(
    op: Op,
    stacks: Mapping[int, Value],
    sources: dict[Value, _Source],
    *,
    keep: bool,
    overlap: bool,
) -> list[Op]:
    """Rewrite the loop `op`, whose inputs at `stacks` are weights. Returns what must precede it."""
    loop = op.run
    assert isinstance(loop, Loop)
    body = loop.body
    index, next_index, indices, next_indices, first_index = (Value() for _ in range(5))
    layers, masters = {}, {}
    for slot, stack in stacks.items():
        weight = sources[stack].weight.layer
        assert weight is not None
        layers[body.inputs[slot]] = _Source(weight, Value(), index)
        masters[body.inputs[slot]] = sources[stack].master
    if keep:
        body.outputs += list(layers)
        op.outputs += list(stacks.values())

    views = _lift_views(body, layers)
    visits = _visits(body, layers, views, free=False)
    added: dict[int, list[Op]] = collections.defaultdict(list)
    gathers, prefetches, carried = {}, [], []
    for i, visit in enumerate(visits):
        early = _lead(visits[:i], visit) if overlap else visit
        if early:
            release, gathers[visit] = visit.source.fetch(visit.value, early.anchor)
        else:
            early = _lead([*visits[i:], *visits[:i]], dataclasses.replace(visit, first=-1))
            upcoming, first = Value(visit.value.shape), Value(visit.value.shape)
            ahead = dataclasses.replace(visit.source, index=next_index)
            release, prefetch = ahead.fetch(upcoming, early.anchor if early else None)
            prefetches.append(prefetch)
            carried.append((first, visit.value, upcoming))
            sources[first] = _Source(visit.source.weight, masters[visit.value], first_index)
        added[early.first if early else 0] += release
    _insert(body, added, gathers, views)
    body.ops += prefetches

    def rewire(
        old: list[Value], constants: list[Value], carries: list[Value], new: list[Value]
    ) -> list[Value]:
        rest = [x for slot, x in enumerate(old) if slot >= loop.first_stack and slot not in stacks]
        return [*constants, *old[: loop.first_stack], *carries, *rest, *new]

    op.inputs = rewire(
        op.inputs, list(masters.values()), [c[0] for c in carried], [indices, next_indices]
    )
    body.inputs = rewire(
        body.inputs,
        [s.master for s in layers.values()],
        [c[1] for c in carried],
        [index, next_index],
    )
    body.outputs[loop.carry_count : loop.carry_count] = [c[2] for c in carried]
    op.outputs[loop.carry_count : loop.carry_count] = [Value() for _ in carried]
    loop.constant_count += len(layers)
    loop.carry_count += len(carried)

    def count() -> list[jax.Array]:
        turns = jnp.arange(loop.length, dtype=jnp.uint32)
        return [turns, jnp.roll(turns, 1 if loop.reverse else -1), turns[-1 if loop.reverse else 0]]

    return [Op("indices", [], [indices, next_indices, first_index], count)]
