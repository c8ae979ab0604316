"""Find the loop over layers in a traced loss, and what each layer reads and writes."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jshard.ir.marks import LAYER, RESTACK, UNSTACK, carry_count, role_of
from jshard.ir.primitives import IDENTITIES
from jshard.ir.program import Op, Program, Value, single
from jshard.ir.tracing import are_same_call
from jshard.sharding.plan import Plan
from jshard.utils.errors import ShardingError


class Slice(NamedTuple):
    """A leaf, or one layer of it."""

    leaf: int
    layer: int | None


@dataclasses.dataclass
class Kind:
    """Layers that are one function, of weights with one layout. Keys are positions in `call`."""

    call: Op
    layers: list[int] = dataclasses.field(default_factory=list)
    weights: dict[int, list[Slice]] = dataclasses.field(default_factory=dict)
    shared: dict[int, Value] = dataclasses.field(default_factory=dict)
    stacked: dict[int, Value] = dataclasses.field(default_factory=dict)  # by layer, as keys are
    written: dict[int, int] = dataclasses.field(
        default_factory=dict
    )  # result: the weight it renews


def refusal(cause: str, fix: str) -> ShardingError:
    return ShardingError(f"This loss cannot be pipelined: {cause}. {fix}, or drop the stage axis.")


class LayerLoop:
    """`program` takes the plan's leaves first. `changed` has the new values of untrained ones."""

    def __init__(self, program: Program, plan: Plan, changed: dict[int, Value]) -> None:
        self._program, self._plan = program, plan
        self._leaves = {x: i for i, x in enumerate(program.inputs[: len(plan.placements)])}
        self._producers = {x: op for op in program.ops for x in op.outputs}
        self.calls = self._largest_chain()
        count = carry_count(self.calls[0])
        self.first, self.last = self.calls[0].inputs[-count:], self.calls[-1].outputs[:count]
        self.results = program.following(x for call in self.calls for x in call.outputs)
        self._check_shapes()
        self.kinds = self._sort_into_kinds()
        self.leaves = {x.leaf for kind in self.kinds for own in kind.weights.values() for x in own}
        self.renewed = {i for i, x in changed.items() if x in self.results or i in self.leaves}
        for leaf in sorted(self.renewed):
            self._trace_back(leaf, changed[leaf])

    def slice_of(self, x: Value) -> Slice | None:
        op = self._producers.get(x)
        if op is None:
            return Slice(self._leaves[x], None) if x in self._leaves else None
        if role_of(op) == UNSTACK and (stack := self.slice_of(op.inputs[0])):
            return Slice(stack.leaf, op.outputs.index(x)) if stack.layer is None else None
        is_same = op.name in (*IDENTITIES, "sharding_constraint")
        return self.slice_of(op.inputs[0]) if is_same else None

    def _largest_chain(self) -> list[Op]:
        """Of calls that each take the last one's results. Trained weights count first."""
        chains: dict[tuple[Value, ...], list[Op]] = {}
        for op in self._program.ops:
            if role_of(op) == LAYER and (count := carry_count(op)):
                chain = chains.pop(tuple(op.inputs[-count:]), [])
                chains[tuple(op.outputs[:count])] = [*chain, op]
        if not chains:
            raise refusal(
                "its layers run inside a jax.checkpoint, scan, cond or custom derivative",
                "Call jshard.run_layers outside that, and use the plan's remat",
            )

        def slices(chain: list[Op]) -> set[Slice]:
            return {found for op in chain for x in op.inputs if (found := self.slice_of(x))}

        def size(chain: list[Op]) -> tuple[int, int]:
            own = [self._plan.placements[i] for i in {x.leaf for x in slices(chain)}]
            return sum(math.prod(p.shape) * p.trainable for p in own), len(chain)

        largest, *others = sorted(chains.values(), key=size, reverse=True)
        self.others = len(others)
        if any(slices(largest) & slices(other) for other in others):
            raise refusal(
                "it runs the same layers more than once",
                "Join the inputs along the batch and call the model once",
            )
        return largest

    def _check_shapes(self) -> None:
        given = [x.abstract for x in self.first]
        for number, call in enumerate(self.calls):
            if (made := [x.abstract for x in call.outputs[: len(given)]]) != given:
                shown = (", ".join(f"{x.dtype}{list(x.shape)}" for x in xs) for xs in (given, made))
                raise refusal(
                    "layer {} turns {} into {}".format(number, *shown),
                    "Have every layer keep the shapes and dtypes that it is given",
                )

    def _sort_into_kinds(self) -> list[Kind]:
        kinds: list[tuple[Hashable, Kind]] = []
        for number, call in enumerate(self.calls):
            key = tuple(self._layout(x) for x in call.inputs[: -len(self.first)])
            alike = (kind for own, kind in kinds if own == key and are_same_call(kind.call, call))
            if (kind := next(alike, None)) is None:
                kinds.append((key, kind := Kind(call)))
            kind.layers.append(number)
        of_weights = self._program.following(self._leaves)
        for _, kind in kinds:
            operands = (self.calls[i].inputs[: -len(self.first)] for i in kind.layers)
            for position, values in enumerate(zip(*operands, strict=True)):
                self._read_operand(kind, position, values, of_weights)
        return [kind for _, kind in kinds]

    def _layout(self, x: Value) -> Hashable:
        if (found := self.slice_of(x)) is None:
            return None
        p = self._plan.placements[found.leaf]
        return p.stored, p.used, p.dtype, p.trainable, p.fp8, found.layer is None

    def _read_operand(
        self, kind: Kind, position: int, values: Sequence[Value], of_weights: set[Value]
    ) -> None:
        if not self.results.isdisjoint(values):
            raise refusal(
                "a layer reads what an earlier one made, other than its input",
                "Pass that along in run_layers' x, and give each layer its own random state",
            )
        if self.slice_of(values[0]):
            kind.weights[position] = [found for x in values if (found := self.slice_of(x))]
        elif len(set(values)) == 1:
            kind.shared[position] = values[0]
        elif values[0] in of_weights and jnp.issubdtype(values[0].dtype, jnp.inexact):
            raise refusal(
                "it changes the layers' weights before their loop",
                "Give run_layers the parameters as they are, and change them inside the block",
            )
        else:
            stack = kind.stacked[position] = Value((len(values), *values[0].shape), values[0].dtype)
            self._program.ops.append(single("stack", values, stack, lambda *xs: jnp.stack(xs)))

    def _trace_back(self, leaf: int, new: Value) -> None:
        """Note which layers' results make the new value of `leaf`, as of a random key's count."""
        op = self._producers.get(new)
        parts = op.inputs if op and role_of(op) == RESTACK else [new]
        for layer, x in enumerate(parts):
            own = Slice(leaf, None if parts == [new] else layer)
            readers = self._readers.get(own, [])
            kind, position, call = readers[0] if len(readers) == 1 else (None, 0, None)
            if kind is None or call is None or x not in call.outputs[len(self.first) :]:
                raise refusal(
                    f"it updates {self._plan.placements[leaf].path} from what the layers make, and "
                    "the stages finish several microbatches at once",
                    "Keep that state inside one layer",
                )
            kind.written[call.outputs.index(x)] = position

    @functools.cached_property
    def _readers(self) -> dict[Slice, list[tuple[Kind, int, Op]]]:
        readers: dict[Slice, list[tuple[Kind, int, Op]]] = {}
        for kind in self.kinds:
            for position, slices in kind.weights.items():
                for number, own in zip(kind.layers, slices, strict=True):
                    readers.setdefault(own, []).append((kind, position, self.calls[number]))
        return readers
