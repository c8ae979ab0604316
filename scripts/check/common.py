"""What every check is given, and what it gives back."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

import jshard
from jshard.hardware.capabilities import lacks_bfloat16
from jshard.hardware.gpu import Hardware
from jshard.hardware.topology import devices_per_host
from jshard.utils.trees import PyTree, leaves_with_paths

REPORT_IT = "If it still fails, report it with the output of jshard check --json."
NO_WEIGHTS = {"unused": jax.ShapeDtypeStruct((1,), "float32")}
MEASURE_THEM = (
    "If the devices really are like this, save their profile with jshard measure --out FILE, and "
    "give it to --hardware here and to --auto-hardware when training."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    devices: list[Any]  # of every process, host by host
    hardware: Hardware | None = None  # the speeds to expect, if any are known
    folder: Path | None = None  # in which to try a checkpoint

    @property
    def device(self) -> Any:
        return self.devices[0]

    @property
    def own_devices(self) -> list[Any]:
        return [device for device in self.devices if device.process_index == jax.process_index()]

    @property
    def is_cpu(self) -> bool:
        return self.device.platform == "cpu"

    @property
    def half_dtype(self) -> str:
        return "float16" if lacks_bfloat16(self.device) else "bfloat16"

    def group_size(self, most: int) -> int:
        """The most devices of a host, up to `most`, that make a group of a power of two."""
        return math.gcd(most, devices_per_host(self.devices))

    @property
    def data_mesh(self) -> Mesh:
        return jshard.make_mesh(data=-1, devices=self.devices)


@dataclasses.dataclass(frozen=True)
class Outcome:
    ok: bool
    detail: str
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_tested: bool = True


class Check(NamedTuple):
    run: Callable[[Setup], Outcome]  # Every process calls it. An exception is a failure.
    advice: str  # what to do if it fails


def not_tested(reason: str, **figures: Any) -> Outcome:
    return Outcome(True, f"Not tested: {reason}", figures, is_tested=False)


def on_host(tree: PyTree, mesh: Mesh | AbstractMesh) -> PyTree:
    """A whole copy of each array, in every process."""
    whole = jax.jit(lambda tree: tree, out_shardings=jax.NamedSharding(mesh, jax.P()))(tree)
    return jax.tree.map(lambda x: np.array(x.addressable_data(0)), whole)


def relative_errors(found: PyTree, expected: PyTree) -> dict[str, float]:
    """For each array by its path, the norm of the difference over the norm of what is expected."""
    pairs = zip(leaves_with_paths(found), jax.tree.leaves(expected), strict=True)
    return {path: float(np.linalg.norm(x - y) / np.linalg.norm(y)) for (path, x), y in pairs}


def worst(errors: dict[str, float]) -> tuple[str, float]:
    """NaN is the worst of all."""
    return list(errors.items())[np.argmax(list(errors.values()))]


def results(function: Callable[..., jax.Array], *arrays: jax.Array) -> list[jax.Array]:
    """Its output, and its arguments' gradients. The last of `arrays` is the cotangent."""
    out, backward = jax.vjp(function, *arrays[:-1])
    return [out, *backward(arrays[-1])]


def worst_sequence(found: jax.Array, expected: jax.Array) -> jax.Array:
    """The largest relative error along the first dimension."""
    others = range(1, found.ndim)
    error, size = (jnp.square(x).sum(tuple(others)) for x in (found - expected, expected))
    # A maximum over devices need not pass a NaN on.
    return jnp.nan_to_num(jnp.sqrt(error / size), nan=jnp.inf, posinf=jnp.inf).max()


def change(before: PyTree, after: PyTree) -> PyTree:
    return jax.tree.map(np.subtract, after, before)


def two_matrices(width: int) -> dict[str, jax.Array]:
    """The weights of a model that is quick to compile."""
    keys = dict(zip(("up", "down"), jax.random.split(jax.random.key(0)), strict=True))
    return {name: jax.random.normal(x, (width, width)) / width**0.5 for name, x in keys.items()}


def two_matrices_loss(params: dict[str, jax.Array], batch: dict[str, jax.Array]) -> jax.Array:
    out = jnp.tanh(batch["x"] @ params["up"]) @ params["down"]
    return jnp.mean(jnp.square(out.astype(jnp.float32)))


def devices_named(ids: list[int]) -> str:
    return f"device {ids[0]}" + (f" and {len(ids) - 1} more" if len(ids) > 1 else "")
