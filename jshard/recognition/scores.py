"""What happens to a matmul's result on the way to its softmax."""

import math
from typing import NamedTuple

import jax

from jshard.ir.program import Op
from jshard.recognition.constants import scaling_of
from jshard.recognition.graph import Graph, is_cast, is_float
from jshard.recognition.notes import NearMiss
from jshard.recognition.views import Dims, contiguous, moved
from jshard.sharding.scope import current_scope


class Change(NamedTuple):
    """An addition to the scores, or a choice between them and something else."""

    op: Op
    position: int  # of the scores among its operands
    dims: Dims
    factor: float  # what they had been multiplied by until then
    is_capped: bool


class Scores:
    """Leaving out `changes`, `value` is `scale * product` or `cap * tanh(scale * product / cap)`.

    `dims` are in the part of the product that slices have kept, which is `kept`.
    """

    def __init__(self, graph: Graph, matmul: Op) -> None:
        self.value = matmul.outputs[0]
        self.kept = [range(size) for size in self.value.shape]
        self.dims, self.narrowest = contiguous(self.value.shape), self.value.itemsize
        self.changes: list[Change] = []
        self.factor, self._uncapped = 1.0, 0.0
        check_precision(matmul)
        while (op := graph.only_reader(self.value)) and self._takes(graph, op):
            self.value = op.outputs[0]

    @property
    def scale(self) -> float:
        return self.factor * (self._uncapped or 1)

    @property
    def cap(self) -> float | None:
        return self.factor if self._uncapped else None

    def _takes(self, graph: Graph, op: Op) -> bool:
        x = self.value
        if op.name == "slice" and op.outputs[0].size < x.size:
            self._slice(op)
        elif len(op.outputs) != 1 or op.outputs[0].size != x.size or op.inputs.count(x) > 1:
            return False
        elif (dims := moved(self.dims, op)) is not None:
            self.dims = dims
        elif is_cast(op):
            self.narrowest = min(self.narrowest, op.outputs[0].itemsize)
        elif (scaling := scaling_of(graph, op)) and 0 < scaling[1] < math.inf:
            self.factor *= scaling[1]
        elif op.name == "tanh" and not self._uncapped:
            self._uncapped, self.factor = self.factor, 1.0
        elif op.name in ("add", "select_n") or (op.name == "sub" and op.inputs[0] is x):
            change = Change(op, op.inputs.index(x), self.dims, self.factor, bool(self._uncapped))
            self.changes.append(change)
        else:
            return is_hint(op)
        return True

    def _slice(self, op: Op) -> None:
        whole = contiguous([len(x) for x in self.kept])
        if set(op.params["strides"] or ()) - {1} or not set(self.dims) <= {*whole, ()}:
            raise NearMiss("layout")
        bounds = zip(self.dims, op.params["start_indices"], op.params["limit_indices"], strict=True)
        for dim, start, stop in (x for x in bounds if x[0]):
            self.kept[whole.index(dim)] = self.kept[whole.index(dim)][start:stop]
        if not all(self.kept):
            raise NearMiss("layout")
        new = dict(zip(whole, contiguous([len(x) for x in self.kept]), strict=True)) | {(): ()}
        self.dims = tuple(new[dim] for dim in self.dims)
        self.changes = [
            x._replace(dims=tuple(new.get(dim, dim) for dim in x.dims)) for x in self.changes
        ]


def is_hint(op: Op) -> bool:
    """About an array that will no longer exist. A rule may need one of jshard's names, though."""
    if op.name == "name":
        return op.params["name"] == "@logits" or not op.params["name"].startswith("@")
    return op.name == "sharding_constraint"


def check_precision(matmul: Op) -> None:
    """On a GPU, jshard's float32 matmuls have JAX's default precision."""
    if not all(map(is_float, (*matmul.inputs[:2], *matmul.outputs))):
        raise NearMiss("precision")
    asked = matmul.params["precision"]
    is_own = asked not in (None, (jax.lax.Precision.DEFAULT,) * 2)
    is_own &= jax.config.values["jax_default_matmul_precision"] is None
    if is_own and not is_on_cpu() and matmul.inputs[0].itemsize > 2:
        raise NearMiss("precision")


def is_on_cpu() -> bool:
    scope = current_scope()
    return scope is not None and getattr(scope.axes.device, "platform", None) == "cpu"
