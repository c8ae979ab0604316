"""Meshes, and the role that each of their axes plays."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jshard.hardware.topology import by_host
from jshard.utils.errors import ShardingError, ShardingWarning, require_count

ROLES = ("replica", "data", "model")


def make_mesh(
    *, replica: int = 1, data: int = 1, model: int = 1, devices: Sequence[Any] | None = None
) -> Mesh:
    """A mesh with the axes `replica`, `data` and `model`. One size may be -1: all that is left.

    Neighbours on `model` are neighbours in a host, where the links are fastest.
    """
    if devices is None:
        devices = by_host(jax.devices())
    sizes = mesh_sizes({"replica": replica, "data": data, "model": model}, len(devices))
    needed = math.prod(sizes.values())
    if 1 < needed < len(devices):
        warnings.warn(
            f"The mesh {describe_sizes(sizes)} leaves {len(devices) - needed} of {len(devices)} "
            "devices idle. Set one axis to -1 to use them all.",
            ShardingWarning,
            stacklevel=2,
        )
    return Mesh(np.array(devices[:needed]).reshape(tuple(sizes.values())), ROLES)


def mesh_sizes(asked: dict[str, int], device_count: int) -> dict[str, int]:
    """`asked` with its -1 filled in, once it is known to fit `device_count` devices."""
    free = [name for name, size in asked.items() if size == -1]
    if len(free) > 1:
        raise ShardingError(f"Only one mesh axis may be -1, but {' and '.join(free)} are.")
    fixed = {name: size for name, size in asked.items() if name not in free}
    for name, size in fixed.items():
        require_count(name, size)
    needed = math.prod(fixed.values())
    if device_count < needed or device_count % needed:
        raise ShardingError(
            f"The mesh {describe_sizes(asked)} does not fit {device_count} devices: "
            f"{' x '.join(map(str, fixed.values()))} = {needed}, which does not divide "
            f"{device_count}. Choose sizes that multiply to {device_count} (one may be -1), or "
            "simulate more devices with jax.config.update('jax_num_cpu_devices', N) or "
            "--cpu-devices N."
        )
    return {name: int(fixed.get(name, device_count // needed)) for name in asked}


def describe_sizes(sizes: dict[str, int]) -> str:
    return ",".join(f"{name}={size}" for name, size in sizes.items())


@dataclasses.dataclass(frozen=True)
class Axes:
    """A mesh with Auto axes, and its name for each role. A role that it lacks is None."""

    mesh: Mesh | AbstractMesh
    replica: str | None
    data: str | None
    model: str | None

    @classmethod
    def of(
        cls,
        mesh: Mesh | AbstractMesh,
        *,
        replica: str | None = None,
        data: str | None = None,
        model: str | None = None,
    ) -> "Axes":
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise ShardingError(f"{mesh!r} is not a mesh. Make one with jshard.make_mesh.")
        names = mesh.axis_names
        given = dict(zip(ROLES, (replica, data, model), strict=True))
        for role, name in given.items():
            if name is not None and (name not in names or list(given.values()).count(name) > 1):
                raise ShardingError(
                    f"{role}_axis={name!r} must be one of the mesh's axes {names}, "
                    "and have no other role."
                )
        roles = {
            role: name or (role if role in names and role not in given.values() else None)
            for role, name in given.items()
        }
        spare = [name for name in names if name not in roles.values()]
        if roles["data"] is None and spare:
            raise ShardingError(
                f"The mesh's axes are {names}, and none is called 'data'. Say which one splits "
                f"the batch, for example data_axis={spare[0]!r}."
            )
        if roles["model"] is None and len(spare) == 1:
            roles["model"] = spare[0]
        # On Explicit axes a constraint only asserts, so work on an Auto twin of the same devices.
        auto = (AxisType.Auto,) * len(names)
        if isinstance(mesh, Mesh):
            return cls(Mesh(mesh.devices, names, axis_types=auto), **roles)
        return cls(AbstractMesh(mesh.axis_sizes, names, axis_types=auto), **roles)

    @property
    def batch(self) -> tuple[str, ...]:
        """The axes that split a batch's rows."""
        return tuple(name for name in (self.replica, self.data) if name)

    @property
    def batch_shards(self) -> int:
        return self.size(self.batch)

    @property
    def is_tensor_parallel(self) -> bool:
        return self.mesh.size > self.batch_shards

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

    def size(self, names: Iterable[str]) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def describe(self, names: Iterable[str]) -> str:
        """The arithmetic of a split, such as `replica=2 x data=4`."""
        return " x ".join(f"{name}={self.mesh.shape[name]}" for name in names) or "1"

    def sharding(self, spec: PartitionSpec) -> NamedSharding:
        """`spec` in the short form that jit gives its outputs, or jit would see a new signature."""
        entries = []
        for entry in spec:
            names = entry if isinstance(entry, tuple) else (entry,)
            names = tuple(name for name in names if name and self.mesh.shape[name] > 1)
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
