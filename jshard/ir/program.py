"""A traced computation as a list of operations that is easy to rearrange, and to run again."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np


@dataclasses.dataclass(eq=False)
class Value:
    """A variable. A later operation may assign it again."""

    shape: tuple[int, ...] = ()
    dtype: Any = None  # These two are known only of what was traced.
    is_on_host: bool = False

    @property
    def itemsize(self) -> int:
        return getattr(self.dtype, "itemsize", 0)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


class Send(NamedTuple):
    """What the scheduler knows of an operation that sends its last input to other devices."""

    kind: str  # as HLO calls it
    axes: tuple[str, ...]
    bytes: float  # of the whole array, on one device
    role: str = "activation"  # or "weight", or "gradient"
    path: str = ""  # of the weight


@dataclasses.dataclass(eq=False)
class Op:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    run: Callable[..., Sequence[Any]]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # A matmul that contracts a split dimension. A barrier on its result would force the sum across
    # devices there and then, before XLA can merge it with others or make it a reduce-scatter.
    is_unreduced: bool = False
    is_backward: bool = False  # made by transposing, and not recomputed by remat
    has_effects: bool = False  # such as printing, so it keeps its place among others that do
    collective: Send | None = None
    # Gives what is bound inside it the user's source line and scopes.
    origin: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    # Its own, and then those of the calls that it was inlined from.
    tracebacks: tuple[Any, ...] = ()


@dataclasses.dataclass(eq=False)
class Program:
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]
    constants: dict[Value, Any]
    partial_outputs: frozenset[int] = frozenset()  # with a leading dimension yet to be summed

    def copy(self) -> "Program":
        """One that can be rewritten without changing this one. They share their values."""
        ops = [dataclasses.replace(x, inputs=[*x.inputs], outputs=[*x.outputs]) for x in self.ops]
        for op in ops:
            if isinstance(op.run, Loop):
                op.run = dataclasses.replace(op.run, body=op.run.body.copy())
        inputs, outputs, constants = [*self.inputs], [*self.outputs], {**self.constants}
        return Program(inputs, ops, outputs, constants, self.partial_outputs)

    def __call__(self, *args: Any) -> list[Any]:
        values = {**self.constants, **dict(zip(self.inputs, args, strict=True))}
        for op in self.ops:
            with op.origin():
                results = op.run(*(values[x] for x in op.inputs))
            values.update(zip(op.outputs, results, strict=True))
        return [values[x] for x in self.outputs]

    def walk(self) -> Iterator[Op]:
        """Every operation, those in loops too."""
        for op in self.ops:
            yield op
            yield from op.run.body.walk() if isinstance(op.run, Loop) else ()

    def part(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> "Program":
        """What leads from `inputs` to `outputs` or to an effect. Values must be assigned once."""
        given, needed, ops = set(inputs), set(outputs), []
        for op in reversed(self.ops):
            if op.has_effects or any(x in needed and x not in given for x in op.outputs):
                ops.append(op)
                needed.update(op.inputs)
        constants = {x: c for x, c in self.constants.items() if x in needed and x not in given}
        return Program([*inputs], ops[::-1], [*outputs], constants).copy()

    def following(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and all that is computed from them."""
        found = set(values)
        for op in self.ops:
            found.update(() if found.isdisjoint(op.inputs) else op.outputs)
        return found

    def assign_once(self) -> None:
        """Give each later assignment a value of its own, so that operations can be reordered."""
        latest = {x: x for x in [*self.inputs, *self.constants]}
        for i, op in enumerate(self.ops):
            inputs = [latest[x] for x in op.inputs]
            latest.update((x, dataclasses.replace(x) if x in latest else x) for x in op.outputs)
            outputs = [latest[x] for x in op.outputs]
            self.ops[i] = dataclasses.replace(op, inputs=inputs, outputs=outputs)
        self.outputs = [latest[x] for x in self.outputs]

    def insert(self, before: Mapping[int, Iterable[Op]]) -> None:
        """Add operations ahead of those at the given positions. `len(ops)` is the end."""
        old, self.ops = self.ops, []
        for position in range(len(old) + 1):
            self.ops += [*before.get(position, ()), *old[position : position + 1]]


@dataclasses.dataclass(eq=False)
class Loop:
    """A scan. Its inputs are constants, carries, then stacks; its outputs carries, then stacks."""

    body: Program
    constant_count: int
    carry_count: int
    length: int
    reverse: bool
    unroll: int

    @property
    def first_stack(self) -> int:
        return self.constant_count + self.carry_count

    def __call__(self, *args: Any) -> list[Any]:
        def step(carries: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.body(*args[: self.constant_count], *carries, *slices)
            return results[: self.carry_count], results[self.carry_count :]

        carries, stacks = jax.lax.scan(
            step,
            list(args[self.constant_count : self.first_stack]),
            list(args[self.first_stack :]),
            length=self.length,
            reverse=self.reverse,
            unroll=self.unroll,
        )
        return [*carries, *stacks]


@dataclasses.dataclass(eq=False)
class Checkpoint:
    """A `jax.checkpoint` that has not been differentiated."""

    body: Program
    policy: Any
    prevent_cse: bool
    is_applied: bool = True

    def __call__(self, *args: Any) -> list[Any]:
        if not self.is_applied:
            return self.body(*args)
        # A new function each time, or JAX would run an earlier trace of a body that has changed.
        run = functools.partial(self.body)
        return jax.checkpoint(run, policy=self.policy, prevent_cse=self.prevent_cse)(*args)


def are_alike(a: Program, b: Program) -> bool:
    """Whether they are known to compute one function."""
    same = dict(zip(a.inputs, b.inputs, strict=False))

    def are_same(xs: list[Value], ys: list[Value]) -> bool:
        return len(xs) == len(ys) and all(map(is_same, xs, ys))

    def is_same(x: Value, y: Value) -> bool:
        if x.abstract != y.abstract or x not in a.constants or y not in b.constants:
            return x.abstract == y.abstract and same.get(x) is y
        pair = a.constants[x], b.constants[y]
        is_known = not any(isinstance(c, jax.Array) for c in pair)
        return pair[0] is pair[1] or (is_known and np.array_equal(*pair))

    if len(a.ops) != len(b.ops) or not are_same(a.inputs, b.inputs):
        return False
    for ours, theirs in zip(a.ops, b.ops, strict=True):
        if not are_same(ours.inputs, theirs.inputs) or not do_the_same(ours, theirs):
            return False
        same.update(zip(ours.outputs, theirs.outputs, strict=True))
    return are_same(a.outputs, b.outputs)


def do_the_same(a: Op, b: Op) -> bool:
    if (a.name, len(a.outputs)) != (b.name, len(b.outputs)):
        return False
    if isinstance(a.run, Loop | Checkpoint) and isinstance(b.run, Loop | Checkpoint):
        is_set_alike = vars(a.run) | {"body": None} == vars(b.run) | {"body": None}
        return is_set_alike and are_alike(a.run.body, b.run.body)
    pairs = ((x, b.params.get(name)) for name, x in a.params.items())
    return all(x is y or (not isinstance(x, np.ndarray | jax.Array) and x == y) for x, y in pairs)


def single(name: str, inputs: Sequence[Value], output: Value, function: Callable[..., Any]) -> Op:
    """An operation with one result."""
    return Op(name, list(inputs), [output], lambda *args: [function(*args)])


def barrier(inputs: Sequence[Value], outputs: Sequence[Value] | None = None) -> Op:
    """No use of any output starts until every input is ready. It costs nothing at run time."""
    return Op(
        "barrier",
        list(inputs),
        list(inputs if outputs is None else outputs),
        lambda *args: jax.lax.optimization_barrier(args),
    )
