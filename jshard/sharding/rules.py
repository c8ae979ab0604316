"""One rule of a table: checked against the mesh, then fitted to an array."""

import dataclasses
from collections.abc import Mapping, Sequence

from jax.sharding import PartitionSpec

from jshard.sharding.axes import ALL_AXES, BATCH_KEY, OPTIONAL_AXES, Axes
from jshard.utils.errors import ShardingError
from jshard.utils.partition_specs import axes_in, dims_of, spec_of

Table = Mapping[str, PartitionSpec]

_OPERATION_ROLES = ("in", "out", "grad", "in_grad", "out_grad")


@dataclasses.dataclass(frozen=True)
class Rule:
    kind: str  # "override", "rule", "solver" or "annotation"
    pattern: str
    spec: PartitionSpec  # in the mesh's own axis names

    @property
    def is_activation(self) -> bool:
        return self.pattern.startswith("@") or bool(self.role)

    @property
    def is_input(self) -> bool:
        return self.pattern.startswith("@batch/")

    @property
    def role(self) -> str:
        """What a key like `"**/o/kernel:out"` addresses in its weight's operations, or else ""."""
        _, colon, suffix = self.pattern.rpartition(":")
        return suffix if colon and suffix in _OPERATION_ROLES else ""

    @property
    def weight_pattern(self) -> str:
        return self.pattern.removesuffix(f":{self.role}") if self.role else self.pattern

    def __str__(self) -> str:
        return f"{self.kind} {self.pattern}".rstrip()

    def fit(self, name: str, shape: Sequence[int], axes: Axes) -> tuple[PartitionSpec, list[str]]:
        """The spec for the array `name`, and a note for each axis that had to be dropped."""
        if len(self.spec) not in (0, len(shape)):
            raise ShardingError(
                f"The {self} = {self.spec} has {len(self.spec)} entries, but {name} has shape "
                f"{tuple(shape)}, of rank {len(shape)}. Give one entry for each dimension, or P(). "
                "A spec describes one layer: leave out the layer axis of a stacked weight, which "
                "is never split, and name such weights in stacked=."
            )
        dims, notes = [], []
        for i, (size, wanted) in enumerate(zip(shape, dims_of(self.spec, len(shape)), strict=True)):
            kept: list[str] = []
            if i == 1 and self._implies_sequence(axes):
                wanted = (*axes.sequence, *wanted) if size >= axes.sequence_shards else wanted
            for axis in wanted if size else ():  # JAX hangs on an empty dimension that is split.
                # XLA pads a sequence that does not divide, where dropping the axis would copy it.
                may_pad = self.is_activation and axis in axes.sequence and not kept
                if may_pad or size % axes.size([*kept, axis]) == 0:
                    kept.append(axis)
                elif self.kind == "override":
                    raise ShardingError(
                        f"The {self} = {self.spec} does not divide {name}, of shape "
                        f"{tuple(shape)}: dimension {i} is split over {axes.describe(wanted)}, but "
                        f"{size} % {axes.size(wanted)} = {size % axes.size(wanted)}. Split another "
                        "dimension, put None there, or change the mesh."
                    )
                else:
                    notes.append(
                        f"{axis} dropped: {axes.describe([*kept, axis])} does not divide "
                        f"dimension {i}, of size {size}"
                    )
            dims.append(kept)
        return spec_of(dims), notes

    def _implies_sequence(self, axes: Axes) -> bool:
        """Whether it is for an activation `[batch, seq, ...]`, and leaves the context axis out."""
        has_batch = self.is_activation and self.role != "grad" and len(self.spec) >= 3
        has_batch = has_batch and not set(axes.batch).isdisjoint(dims_of(self.spec)[0])
        return has_batch and set(axes.sequence).isdisjoint(axes_in(self.spec))


def read_table(table: Table | None, kind: str, axes: Axes) -> list[Rule]:
    if table is not None and not isinstance(table, Mapping):
        raise ShardingError(f"{kind}s must be a dict from a path pattern to a PartitionSpec.")
    return [_read_rule(kind, pattern, spec, axes) for pattern, spec in (table or {}).items()]


def _read_rule(kind: str, pattern: str, spec: PartitionSpec, axes: Axes) -> Rule:
    if not isinstance(pattern, str) or not isinstance(spec, PartitionSpec):
        raise ShardingError(
            f"The {kind} {pattern!r}: {spec!r} must map a string to a PartitionSpec, as in "
            "{'**/kernel': P(None, 'model')}. P() is replicated."
        )
    where = f"The {kind} {pattern} = {spec}"
    if pattern == BATCH_KEY and len(spec) != 1:
        raise ShardingError(f"{where} must have one entry, as in P(('data', 'model')).")
    if any(entry is PartitionSpec.UNCONSTRAINED for entry in spec):
        raise ShardingError(f"{where} leaves a dimension unconstrained. Give an axis or None.")

    def on_mesh(name: str) -> list[str]:
        own = axes.own_names.get(name)
        if name in OPTIONAL_AXES and name == axes.model and "model" in axes_in(spec):
            return []  # The mesh's own axis of that name acts as `model`, which is named too.
        if own or name in axes.mesh.axis_names:
            return [own or name]
        if name in ALL_AXES and kind == "rule":  # One table serves every mesh.
            return []
        raise ShardingError(
            f"{where} names the axis {name!r}, which the mesh lacks. Use one of its axes: "
            f"{', '.join(axes.mesh.axis_names)}."
        )

    dims = [[axis for name in dim for axis in on_mesh(name)] for dim in dims_of(spec)]
    named = [axis for dim in dims for axis in dim]
    if not set(axes.stages).isdisjoint(named):
        raise ShardingError(
            f"{where} names the pipeline's axis {axes.stage!r}, which splits only the layers, "
            "with no rule. Leave it out."
        )
    if repeated := sorted({axis for axis in named if named.count(axis) > 1}):
        raise ShardingError(
            f"{where} repeats the axis {repeated[0]!r}. An axis can split only one dimension, "
            "once: put None in the other place."
        )
    rule = Rule(kind, pattern, spec)
    has_batch = (rule.is_activation and rule.role != "grad") or pattern == BATCH_KEY
    if has_batch:
        dims = [axes.with_batch_axes(dim, named) for dim in dims]
    return Rule(kind, pattern, spec_of(dims))
