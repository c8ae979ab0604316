"""Lower and compile a step, and keep what the compiler says while it works."""

import os
import sys
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from jshard.hardware.compile_only import kernel_cache_options
from jshard.hardware.topology import devices_of
from jshard.utils import compile_cache
from jshard.utils.errors import ShardingError
from jshard.utils.trees import PyTree

_NO_DEVICES = (
    "An abstract mesh cannot be compiled for. Make the mesh with "
    "make_mesh(devices=jshard.absent_devices('h100', count))."
)


def lower(step: Any, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]) -> jax.stages.Lowered:
    if isinstance(step, jax.stages.Compiled):
        raise ShardingError(
            "A compiled step has lost the compiler's warnings. Give inspect the step and its "
            "arguments, or step.lower(...)."
        )
    if isinstance(step, jax.stages.Lowered):
        if args or kwargs:
            raise ShardingError("A lowered step already has its arguments. Give inspect no others.")
        return step
    meshes = _meshes((args, kwargs))
    if meshes and all(isinstance(mesh, AbstractMesh) for mesh in meshes):
        raise ShardingError(_NO_DEVICES)
    if not hasattr(step, "lower"):
        step = jax.jit(step, donate_argnums=(0,) if args else ())
    return step.lower(*args, **kwargs)


def _meshes(arguments: PyTree) -> list[Mesh | AbstractMesh]:
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(arguments))
    return [x.mesh for x in shardings if x is not None and hasattr(x, "mesh")]


def compile_with_log(
    lowered: jax.stages.Lowered, arguments: PyTree
) -> tuple[jax.stages.Compiled, str]:
    """The partitioner reports some faults only on the process's stderr, so that is read.

    A hit in either of JAX's caches would print no log. An option that changes nothing spoils the
    one in memory, but is left out of the key of the one on disk.
    """
    options: dict[str, Any] = {"xla_dump_hlo_pipeline_re": uuid.uuid4().hex}
    if meshes := _meshes(arguments):
        options |= kernel_cache_options(devices_of(meshes[0]))
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        os.dup2(log.fileno(), 2)
        try:
            with compile_cache.disabled():
                compiled = lowered.compile(options)
        except RuntimeError as error:
            if "device_assignment cannot be `None`" in str(error):
                raise ShardingError(_NO_DEVICES) from error
            raise
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            log.seek(0)
            text = log.read()
            sys.stderr.write(text)
    return compiled, text
