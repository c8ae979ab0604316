"""The roles of a mesh's axes. Other code asks for a role, and never names an axis."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jshard.utils.errors import ShardingError

# The standard axes, outermost first, and what each one does.
_ROLES = {
    "stage": {"layers"},
    "replica": {"batch", "gradient"},
    "data": {"batch", "gradient", "storage"},
    "expert": {"batch", "gradient", "storage", "experts"},
    "context": {"sequence", "gradient", "storage"},
    "model": {"tensor"},
}
ALL_AXES = tuple(_ROLES)
AXIS_NAMES = ("replica", "data", "model")  # `make_mesh` adds the others only where they exceed 1.
OPTIONAL_AXES = tuple(name for name in ALL_AXES if name not in AXIS_NAMES)
DEFAULT_AXIS = "data"  # On the command line, it takes the devices that no other axis was given.
BATCH_KEY = ":rows"  # In a table of rules, it gives further axes the roles of `data`.


@dataclasses.dataclass(frozen=True)
class Axes:
    """A mesh with Auto axes. Each role is a tuple of their names, outermost first."""

    mesh: Mesh | AbstractMesh
    replica: str | None  # the mesh's own name for each standard axis, if it has that axis
    data: str | None
    model: str | None
    like_data: tuple[str, ...] = ()
    given_types: tuple[AxisType, ...] = dataclasses.field(default=(), compare=False)
    expert: str | None = None
    context: str | None = None
    stage: str | None = None
    is_pipelined: bool = True  # If not, `stage` acts as more of `data`.

    @classmethod
    def of(cls, mesh: Mesh | AbstractMesh, infer: bool = True, /, **given: str | None) -> "Axes":
        """`given` maps standard names to the mesh's own.

        An optional axis has its roles by its name alone only on a mesh like `make_mesh`'s, and with
        `infer`. On a user's own mesh that name may mean anything.
        """
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise ShardingError(f"{mesh!r} is not a mesh. Make one with jshard.make_mesh.")
        names, taken = mesh.axis_names, list(given.values())
        for standard, name in given.items():
            if name is not None and (name not in names or taken.count(name) > 1):
                raise ShardingError(
                    f"{standard}_axis={name!r} must be one of the mesh's axes {names}, "
                    "and have no other role."
                )
        is_standard = names == tuple(x for x in ALL_AXES if x in (*AXIS_NAMES, *names))
        by_name = set(ALL_AXES if is_standard and infer else AXIS_NAMES).intersection(names)
        own: dict[str, Any] = {
            x: given.get(x) or (x if x in by_name and x not in taken else None) for x in _ROLES
        }
        spare = [name for name in names if name not in own.values()]
        if own["data"] is None and spare:
            raise ShardingError(
                f"The mesh's axes are {names}, and none is called 'data'. Say which one splits "
                f"the batch, for example data_axis={spare[0]!r}."
            )
        if own["model"] is None and len(spare) == 1:
            own["model"] = spare[0]
        # On Explicit axes a constraint only asserts, so work on an Auto twin of the same devices.
        auto = mesh.update(axis_types=(AxisType.Auto,) * len(names))
        return cls(auto, **own, like_data=(), given_types=tuple(mesh.axis_types))

    def with_batch_over(self, names: Sequence[str]) -> "Axes":
        """The same mesh, on which all of `names` split the batch, as in plain FSDP."""
        usual = dataclasses.replace(self, like_data=()).batch
        if missing := [name for name in self.wide(usual) if name not in names]:
            raise ShardingError(
                f"{BATCH_KEY} leaves out {missing[0]!r}, which always splits the batch. Name it "
                "too, as in P(('data', 'model'))."
            )
        added = tuple(x for x in self.mesh.axis_names if x in names and x not in usual)
        context = None if self.context in added else self.context
        return dataclasses.replace(self, like_data=added, context=context)

    @property
    def own_names(self) -> dict[str, str | None]:
        return {x: getattr(self, x) for x in _ROLES if x in AXIS_NAMES or getattr(self, x)}

    @functools.cached_property
    def _kinds(self) -> dict[str, str]:
        """The standard axis that each one acts as. One of the user's own acts as `model`."""
        kinds = {name: x for x, name in self.own_names.items() if name and x != "model"}
        kinds |= dict.fromkeys(self.like_data, "data")
        if self.stage and not self.is_pipelined:
            del kinds[self.stage]  # Last, it splits each of `data`'s shards further.
            kinds[self.stage] = "data"
        return kinds | {name: "model" for name in self.mesh.axis_names if name not in kinds}

    def _having(self, role: str) -> tuple[str, ...]:
        return tuple(name for name, kind in self._kinds.items() if role in _ROLES[kind])

    @property
    def batch(self) -> tuple[str, ...]:
        """The axes that split the batch dimension."""
        return self._having("batch")

    @property
    def sequence(self) -> tuple[str, ...]:
        """The axes of more than one device that split the sequence, which follows the batch."""
        return self.wide(self._having("sequence"))

    @property
    def gradient(self) -> tuple[str, ...]:
        """The axes over which each device's gradient is only a partial sum, the batch's first."""
        return tuple(sorted(self._having("gradient"), key=lambda name: name not in self.batch))

    @property
    def storage(self) -> tuple[str, ...]:
        """The axes of more than one device over which ZeRO stores shards."""
        return self.wide(self._having("storage"))

    @property
    def replicas(self) -> tuple[str, ...]:
        """The axes that sum gradients and hold the same shards, as in HSDP."""
        return tuple(name for name in self.gradient if name not in self._having("storage"))

    @property
    def can_misplace_rows(self) -> bool:
        """Whether XLA gets some matmuls wrong on this mesh. See `passes/guards/layouts.py`."""
        return bool(self.wide(self.replicas)) and len(self.wide(self.mesh.axis_names)) > 2

    @property
    def experts(self) -> tuple[str, ...]:
        """The axis, if it has more than one device, that splits the experts of a mixture."""
        return self.wide(self._having("experts"))

    @property
    def stages(self) -> tuple[str, ...]:
        """The axis, if it has more than one device, that splits the layers into a pipeline."""
        return self.wide(self._having("layers"))

    @property
    def stage_devices(self) -> int:
        """How many share one stage's work, as a pipeline's programs are written. With none, all."""
        return self.mesh.size // self.size(self.stages)

    @property
    def tensor(self) -> tuple[str, ...]:
        """The axes of more than one device that split heads and features."""
        return self.wide(self._having("tensor"))

    @property
    def tensor_group(self) -> str | None:
        """The one of those that manual tensor parallelism, and a model's own table, split over."""
        return self.model if self.model in self.tensor else None

    @property
    def batch_shards(self) -> int:
        return self.size(self.batch)

    @property
    def sequence_shards(self) -> int:
        return self.size(self.sequence)

    def batch_for(self, rows: int) -> tuple[str, ...]:
        """The axes that split the batch, or none if they do not divide so many rows."""
        return self.batch if rows % self.batch_shards == 0 else ()

    def with_batch_axes(self, names: Sequence[str], named: Collection[str]) -> list[str]:
        """In an activation's spec, `data` stands for all the standard axes that split the batch.

        Those that the spec has `named` stay where they are.
        """
        usual = [x for x in self.batch if x not in self.like_data]
        batch = [x for x in usual if x == self.data or x not in named]
        return [x for name in names for x in (batch if name == self.data else [name])]

    def wide(self, names: Iterable[str]) -> tuple[str, ...]:
        """Those of `names` that have more than one device, and so split anything."""
        return tuple(name for name in names if self.mesh.shape[name] > 1)

    def size(self, names: Iterable[str]) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def describe(self, names: Iterable[str]) -> str:
        """The arithmetic of a split, such as `replica=2 x data=4`."""
        return " x ".join(f"{name}={self.mesh.shape[name]}" for name in names) or "1"

    @property
    def explicit_twins(self) -> list[AbstractMesh]:
        """The meshes that code for Explicit axes may expect: the user's own, or all Explicit."""
        every = (AxisType.Explicit,) * len(self.mesh.axis_names)
        kinds = dict.fromkeys([self.given_types, every])
        return [self.mesh.abstract_mesh.update(axis_types=x) for x in kinds if every[0] in x]

    @property
    def device(self) -> Any:
        """One of the mesh's devices, or None if the mesh is abstract."""
        return self.mesh.devices.flat[0] if isinstance(self.mesh, Mesh) else None

    def require_devices(self) -> None:
        if self.device is None:
            raise ShardingError(
                "This plan's mesh is abstract, so it can only be read. To run a step, use "
                "make_mesh; to compile one, make_mesh(devices=jshard.absent_devices(...))."
            )

    def sharding(self, spec: PartitionSpec) -> NamedSharding:
        """`spec` in the short form that jit gives its outputs, or jit would see a new signature."""
        entries = []
        for entry in spec:
            names = self.wide(filter(None, entry if isinstance(entry, tuple) else (entry,)))
            entries.append(names[0] if len(names) == 1 else names or None)
        while entries and entries[-1] is None:
            entries.pop()
        return NamedSharding(self.mesh, PartitionSpec(*entries))

    def constrain(self, x: jax.Array, spec: PartitionSpec) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, self.sharding(spec))

    def adopt(self, x: Any) -> Any:
        """An array from the Explicit twin of this mesh, in the same layout on this one."""
        if isinstance(x, jax.Array) and jax.typeof(x).sharding.mesh.explicit_axes:
            return self.constrain(x, jax.typeof(x).sharding.spec)
        return x


@functools.lru_cache(maxsize=64)
def device_groups(axes: Axes, names: tuple[str, ...]) -> np.ndarray:
    """Positions in the mesh, with a row for each group of devices that differ only on `names`."""
    mesh = axes.mesh
    dims = [mesh.axis_names.index(name) for name in names]
    devices = np.arange(mesh.size).reshape(mesh.axis_sizes)
    return np.moveaxis(devices, dims, range(-len(dims), 0)).reshape(-1, axes.size(names))
