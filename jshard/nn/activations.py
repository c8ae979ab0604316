"""Named activations, which a plan's `"@name"` keys give sharding constraints."""

from collections.abc import Callable, Collection

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding, PartitionSpec

from jshard.sharding.axes import Axes
from jshard.sharding.plan import Plan
from jshard.sharding.scope import Scope, current_scope
from jshard.utils.errors import ShardingError, nearest
from jshard.utils.partition_specs import dims_of, spec_of
from jshard.utils.patterns import matches
from jshard.utils.trees import PyTree, leaves_with_paths


def constrain(x: jax.Array, name: str) -> jax.Array:
    """Name the activation `x`, for the key `"@name"` to constrain. Outside a plan, the identity."""
    scope = current_scope()
    if scope is None:
        return x
    return constrain_to(scope, name, x, activation_spec(scope, name, x.shape))


def constrain_to(scope: Scope, name: str, x: jax.Array, spec: PartitionSpec | None) -> jax.Array:
    return checkpoint_name(_constraint(scope, name, x, spec), f"@{name}")


def constrain_gradient(x: jax.Array, name: str) -> jax.Array:
    """Like `constrain`, but for the gradient of `x` alone."""
    scope = current_scope()
    spec = activation_spec(scope, name, x.shape) if scope else None
    if scope is None or (spec is None and not scope.for_solver):
        return x
    return on_gradient(x, lambda gradient: _constraint(scope, name, gradient, spec))


def on_gradient(x: jax.Array, constraint: Callable[[jax.Array], jax.Array]) -> jax.Array:
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvps(lambda tangent, *_: constraint(tangent))
    return identity(x)


def constrain_tokens(x: jax.Array, name: str, width: int) -> jax.Array:
    """Split the tokens of `x`, and not its width, as in the activation `name` of that `width`."""
    scope = current_scope()
    if scope is None or scope.for_solver:
        return x
    spec = activation_spec(scope, name, (*x.shape[:-1], width))
    return x if spec is None else scope.axes.constrain(x, spec_of(dims_of(spec, x.ndim)[:-1]))


def _constraint(scope: Scope, name: str, x: jax.Array, spec: PartitionSpec | None) -> jax.Array:
    if not scope.for_solver or not x.shape:
        return x if spec is None else scope.axes.constrain(x, spec)
    # An empty constraint shows the solver where its own would go, in the gradient as well.
    free = NamedSharding(scope.axes.mesh, PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * x.ndim))
    with jax.named_scope(f"@{name}"):
        return jax.lax.with_sharding_constraint(
            x, free if spec is None else scope.axes.sharding(spec)
        )


def split_sequence(x: jax.Array) -> jax.Array:
    """`[batch, seq, ...]` with its sequence over the context axis, and the rest left open."""
    scope = current_scope()
    if scope is None or not scope.axes.sequence:
        return x
    return jax.lax.with_sharding_constraint(x, sequence_sharding(scope.axes, x.ndim))


def sequence_sharding(axes: Axes, rank: int) -> NamedSharding:
    rest = [PartitionSpec.UNCONSTRAINED] * (rank - 2)
    return NamedSharding(
        axes.mesh, PartitionSpec(PartitionSpec.UNCONSTRAINED, axes.sequence, *rest)
    )


def constrain_inputs(batch: PyTree) -> PyTree:
    """Constrain the arrays of a microbatch that keys like `"@batch/tokens"` address."""
    scope = current_scope()
    if scope is None or not any(rule.is_input for rule in scope.activations):
        return batch
    leaves = [constrain(x, f"batch/{path}") for path, x in leaves_with_paths(batch)]
    return jax.tree.unflatten(jax.tree.structure(batch), leaves)


def activation_spec(scope: Scope, name: str, shape: tuple[int, ...]) -> PartitionSpec | None:
    for rule in scope.activations:
        if not rule.role and matches(rule.pattern, f"@{name}"):
            return rule.fit(f"the activation {name}", shape, scope.axes)[0]
    return None


def check_overrides_matched(plan: Plan, names: Collection[str]) -> None:
    """`names` are those that `checkpoint_name` left in a traced loss."""
    named = [name for name in names if name.startswith("@")]
    for rule in plan.activations:
        is_required = rule.kind == "override" and not rule.role
        if is_required and not any(matches(rule.pattern, name) for name in named):
            known = f"The nearest names are {nearest(rule.pattern, named)}. " if named else ""
            raise ShardingError(
                f"The {rule} matches no activation of this loss. {known}"
                f"Name one with jshard.constrain(x, {rule.pattern[1:]!r})."
            )
