"""A model's forward pass, under whatever mesh the caller has made current."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jshard.utils.current_mesh import no_mesh, on_auto_axes
from jshard.utils.runtime.dispatch import paced


def under_any_mesh(forward: Callable[..., Any], model: Any, *inputs: Any) -> Any:
    """`forward(model, *inputs)`. It runs beside the weights, and its results suit the caller."""
    try:
        current = jax.sharding.get_mesh()
    except ValueError:  # Under a trace. The results are typed like the inputs, so those go first.
        return on_auto_axes(lambda inputs, model: forward(model, *inputs))(inputs, model)
    if current.empty or (_mesh_of(model) == current and not current.explicit_axes):
        return forward(model, *inputs)
    with no_mesh():
        model = jax.tree.map(_on_auto_axes, model)
        mesh = _mesh_of(model)
        beside = NamedSharding(mesh, PartitionSpec()) if mesh else _sharding_of(model)
        inputs = jax.tree.map(lambda x: _moved(x, beside), inputs)
        return jax.device_put(forward(model, *inputs), NamedSharding(current, PartitionSpec()))


def _sharding_of(tree: Any) -> Any:
    return getattr(jax.tree.leaves(tree)[0], "sharding", None)


def _mesh_of(tree: Any) -> Any:
    return getattr(_sharding_of(tree), "mesh", None)


def _on_auto_axes(x: Any) -> Any:
    if (mesh := _mesh_of(x)) is None or not mesh.explicit_axes:
        return x
    auto = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    return _moved(x, NamedSharding(auto, x.sharding.spec))


def _moved(x: Any, sharding: Any) -> Any:
    if not isinstance(x, jax.Array):
        return x
    return paced(jax.device_put(x, sharding or jax.local_devices()[0]))
