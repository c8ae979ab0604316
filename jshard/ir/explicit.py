"""Equations that were traced on Explicit axes, run on Auto ones, where passes can lay them out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jshard.utils.current_mesh import RETYPE_SCOPE, abstract_mesh

Bind = Callable[..., Sequence[Any]]  # bind(params, *operands)

# Their inner computations work on scalars, whatever the types outside.
_WITH_SCALAR_BODY = ("scatter", "reduce", "select_and_")


def asked_layout(equation: Any, scope: Any) -> PartitionSpec | None:
    """The layout that a `reshard` or an `out_sharding=` asks for."""
    sharding = equation.params.get("dst_sharding", equation.params.get("out_sharding"))
    if not _is_explicit(sharding) or any(entry.name == RETYPE_SCOPE for entry in scope.stack):
        return None
    return PartitionSpec(*sharding.spec.partitions)


def is_cast(equation: Any) -> bool:
    """Whether it changes only the type of its operand."""
    is_assertion = equation.primitive.name == "sharding_constraint"
    return equation.primitive.name == "reshard" or (
        is_assertion and _is_explicit(equation.params["sharding"])
    )


def bind_on(mesh: AbstractMesh, equation: Any, bind: Bind, operands: Sequence[Any]) -> list[Any]:
    """Call it in the equation's own context. Operands and results are on the Auto `mesh`."""
    has_body = any(True for _ in core.jaxprs_in_params(equation.params))
    if not has_body or equation.primitive.name.startswith(_WITH_SCALAR_BODY):
        with abstract_mesh(mesh):
            return list(bind(_without_layouts(equation.params), *operands))
    # A `cond`, a `while` or a `shard_map` keeps its types, so its operands take them again.
    if jax.sharding.get_abstract_mesh().explicit_axes:
        types = (variable.aval.sharding.spec for variable in equation.invars)
        operands = [jax.reshard(x, spec) for x, spec in zip(operands, types, strict=True)]
    return [to_auto(mesh, x) for x in bind(equation.params, *operands)]


def to_auto(mesh: AbstractMesh, x: Any) -> Any:
    if not isinstance(x, jax.Array) or not jax.typeof(x).sharding.mesh.explicit_axes:
        return x
    with abstract_mesh(mesh):
        return jax.reshard(x, PartitionSpec())


def _without_layouts(params: Mapping[str, Any]) -> dict[str, Any]:
    return {name: None if _is_explicit(value) else value for name, value in params.items()}


def _is_explicit(sharding: Any) -> bool:
    return isinstance(sharding, NamedSharding) and bool(sharding.mesh.explicit_axes)
