"""Code that must not depend on which mesh the caller has made current."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import AbstractMesh, PartitionSpec

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

NO_MESH = AbstractMesh((), ())
RETYPE_SCOPE = "retype"  # names a `reshard` that is there for its type, and need move nothing


@contextlib.contextmanager
def no_mesh() -> Iterator[None]:
    """Also a decorator, as `@no_mesh()`, for a public call that runs programs of its own."""
    try:
        cleared: Any = jax.set_mesh(None)
    except ValueError:  # Under a trace, only the abstract mesh can change.
        cleared = jax.sharding.use_abstract_mesh(NO_MESH)
    with cleared:
        yield


@contextlib.contextmanager
def abstract_mesh(mesh: AbstractMesh) -> Iterator[None]:
    """JAX refuses to go straight from one mesh to one of another size."""
    with jax.sharding.use_abstract_mesh(NO_MESH), jax.sharding.use_abstract_mesh(mesh):
        yield


def on_auto_axes(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn`, callable from code on Explicit axes. Results are typed like its first array."""

    @functools.wraps(fn)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return fn(*args, **kwargs)
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
        first = jax.typeof(next(iter(arrays.values()), 0))

        def call(arrays: dict[int, jax.Array]) -> Result:
            merged = [arrays.get(i, x) for i, x in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(structure, merged)
            return fn(*args, **kwargs)

        def typed(y: jax.Array) -> jax.Array:
            dims = zip(first.sharding.spec, first.shape, y.shape, strict=False)
            return jax.reshard(y, PartitionSpec(*(name if a == b else None for name, a, b in dims)))

        with jax.named_scope(RETYPE_SCOPE):
            results = jax.sharding.auto_axes(call, out_sharding=PartitionSpec())(arrays)
            return jax.tree.map(typed, results)

    return wrapped
