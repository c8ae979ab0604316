"""Lower and compile a step, and keep what the compiler says and plans while it works."""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh

from jshard.hardware.compile_only import absent_gpu_options
from jshard.hardware.topology import devices_of
from jshard.inspection.compiled import thunks
from jshard.inspection.compiled.buffers import Lifetimes, read_lifetimes
from jshard.ir.tracing import PallasKernel, pallas_kernels
from jshard.utils.errors import ShardingError
from jshard.utils.log import redirected
from jshard.utils.runtime import compile_cache
from jshard.utils.trees import PyTree

_NO_DEVICES = (
    "An abstract mesh cannot be compiled for. Make the mesh with "
    "make_mesh(devices=jshard.absent_devices('h100', count))."
)


class Compilation(NamedTuple):
    compiled: jax.stages.Compiled
    log: str
    runtime_plan: thunks.RuntimePlan
    lifetimes: Lifetimes


def lower(
    step: Any, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> tuple[jax.stages.Lowered, list[PallasKernel]]:
    """Only the trace has the costs that kernels declare, and a lowered step has lost it."""
    if isinstance(step, jax.stages.Compiled):
        raise ShardingError(
            "A compiled step has lost the compiler's warnings. Give inspect the step and its "
            "arguments, or step.lower(...)."
        )
    if isinstance(step, jax.stages.Lowered):
        if args or kwargs:
            raise ShardingError("A lowered step already has its arguments. Give inspect no others.")
        return step, []
    meshes = _meshes((args, kwargs))
    if meshes and all(isinstance(mesh, AbstractMesh) for mesh in meshes):
        raise ShardingError(_NO_DEVICES)
    if not hasattr(step, "lower"):
        step = jax.jit(step, donate_argnums=(0,) if args else ())
    if not hasattr(step, "trace"):
        return step.lower(*args, **kwargs), []
    traced = step.trace(*args, **kwargs)
    return traced.lower(), pallas_kernels(traced.jaxpr)


def _meshes(arguments: PyTree) -> list[Mesh | AbstractMesh]:
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(arguments))
    return [x.mesh for x in shardings if x is not None and hasattr(x, "mesh")]


def compile_step(lowered: jax.stages.Lowered, arguments: PyTree) -> Compilation:
    meshes = _meshes(arguments)
    options: dict[str, Any] = absent_gpu_options(devices_of(meshes[0]) if meshes else [])
    with tempfile.TemporaryDirectory(prefix="jshard-plan-") as folder:
        compiled, log = _compile_with_log(lowered, options | thunks.dump_options(folder))
        return Compilation(compiled, log, thunks.read_dump(folder), read_lifetimes(folder))


def _compile_with_log(
    lowered: jax.stages.Lowered, options: dict[str, Any]
) -> tuple[jax.stages.Compiled, str]:
    """The partitioner reports some faults only on the process's stderr, so that is read.

    A hit in either of JAX's caches would print no log. The dump's new folder spoils the one in
    memory, but is left out of the key of the one on disk.
    """
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            with redirected(2, log.fileno()), compile_cache.disabled():
                compiled = lowered.compile(options)
        except RuntimeError as error:
            if "device_assignment cannot be `None`" in str(error):
                raise ShardingError(_NO_DEVICES) from error
            raise
        finally:
            log.seek(0)
            text = log.read()
            sys.stderr.write(text)
    return compiled, text
