"""A traced computation as a list of operations that is easy to rearrange, and to run again."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax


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
