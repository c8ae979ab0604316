"""What is settled before the search: where the batch dimension lies, and where sums can wait.

Each example stays on its own devices, so the batch's axes split every operation that has a batch
dimension along that dimension.
"""

import math
from collections.abc import Iterator

from jshard.ir.primitives import LINEAR, SUMS
from jshard.sharding.axes import Axes
from jshard.solver.graph.nodes import Graph, Node, Tensor
from jshard.utils.partition_specs import dims_of

_ADDITIONS = ("add", "add_any", "sub")
_SCALINGS = ("mul", "div")


def settle(graph: Graph, axes: Axes) -> None:
    if axes.batch_shards > 1:
        _follow_batch(graph, axes)
    _mark_gradient_sums(graph)
    _mark_carriers(graph)


def _follow_batch(graph: Graph, axes: Axes) -> None:
    """It spreads forward as far as it can, then back into what is broadcast to meet it."""
    dims: dict[Tensor, int] = {}
    for node in (x for x in graph.nodes if x.name == "shard_map" and x.constraints):
        for x, spec in zip(node.outputs, (node.constraints or ())[len(node.inputs) :], strict=True):
            dims.update((x, i) for i, dim in enumerate(dims_of(spec)) if {*dim} & {*axes.batch})

    def choose(node: Node, factor: int | None) -> bool:
        if factor is None or node.factors.sizes[factor] % axes.batch_shards:
            return False
        node.batch_factor = factor
        for x, letters in zip(node.outputs, node.factors.results, strict=True):
            if factor in letters:
                dims[x] = letters.index(factor)
        return True

    def from_inputs(node: Node) -> Iterator[int | None]:
        for x, letters in zip(node.inputs, node.factors.operands, strict=True):
            if x in dims:
                yield letters[dims[x]]

    def from_readers(node: Node) -> Iterator[int | None]:
        for x, letters in zip(node.outputs, node.factors.results, strict=True):
            for reader, slot in x.readers if x.weight is None else ():
                wanted = reader.factors.operands[slot]
                if reader.batch_factor is not None and reader.batch_factor in wanted:
                    yield letters[wanted.index(reader.batch_factor)]

    for node in graph.batch:
        choose(node, next(iter(node.factors.results[0]), None))
    pending = [node for node in graph.nodes if node.weight is None and node.batch_factor is None]
    count = len(pending) + 1
    while len(pending) < count:
        count = len(pending)
        for node in pending:
            if not any(choose(node, factor) for factor in from_inputs(node)):
                _resume(node, dims)
        pending = [node for node in pending if node.batch_factor is None]
        for node in reversed(pending if len(pending) == count else ()):
            any(choose(node, factor) for factor in from_readers(node))
        pending = [node for node in pending if node.batch_factor is None]


def _resume(node: Node, dims: dict[Tensor, int]) -> None:
    """After an operation that needs the batch whole, it is split again where it reappears."""
    for x in node.inputs:
        for result in node.outputs if x in dims else ():
            if result.shape[dims[x] : dims[x] + 1] == x.shape[dims[x] : dims[x] + 1]:
                dims.setdefault(result, dims[x])


def summed_slots(node: Node) -> list[int]:
    """The operands in which `node` is linear. A product is so in its largest."""
    slots = range(len(node.inputs))
    if node.name in _SCALINGS:
        return [max(slots[: 1 + (node.name == "mul")], key=lambda i: _own_size(node.inputs[i]))]
    is_linear = node.name in LINEAR or node.name == "carry" or node.factors.kind == "view"
    return list(slots) if is_linear else []


def _own_size(x: Tensor) -> int:
    """How many distinct numbers `x` holds."""
    while x.producer and x.producer.name in ("broadcast_in_dim", "convert_element_type"):
        x = x.producer.inputs[0]
    return math.prod(x.shape) if x.producer else 0


def _mark_gradient_sums(graph: Graph) -> None:
    """A gradient stays partial through the linear steps that end it."""
    pending = [node.inputs[0] for node in graph.gradients.values()]
    while pending:
        x = pending.pop()
        node = x.producer
        if not node or node.sums_batch or node.batch_factor is not None:
            continue
        if len(x.readers) > 1 or x.weight is not None or not summed_slots(node):
            continue
        if node.rule:
            continue
        node.sums_batch, node.constraints = True, None
        pending += [node.inputs[slot] for slot in summed_slots(node)]


def _mark_carriers(graph: Graph) -> None:
    """XLA merges the reductions of partial sums that are added, so those can be carried so far."""
    able: set[Node] = set()
    for node in graph.nodes:
        is_linear = (
            node.name in (*_ADDITIONS, "convert_element_type") or node.factors.kind == "view"
        )
        sources = (x.producer for x in node.inputs)
        if is_linear and all(s and (s in able or s.name in SUMS) for s in sources):
            able.add(node)
    for node in reversed(graph.nodes):
        if node in able and node.name != "enter":
            readers = [reader for x in node.outputs for reader, _ in x.readers]
            if (
                node.name == "constraint"
            ):  # An all-reduce and then a slice become one reduce-scatter.
                node.may_carry = all(reader.name == "constraint" for reader in readers)
            else:
                node.may_carry = node.name in _ADDITIONS or any(r.may_carry for r in readers)
