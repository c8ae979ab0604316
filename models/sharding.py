"""A model that already exists, into its shards by its policy, and back."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jshard
from jshard import ShardingError
from jshard.models.creation import rules, rules_by
from jshard.models.nested import find_parts
from jshard.models.policy import Policy, replace_modules, table_for
from jshard.models.registry import config_of, find_policy
from jshard.utils.selection import select
from jshard.utils.trees import Leaf, PyTree, describe_leaves, share_variables


class Sharded(NamedTuple):
    model: PyTree
    plan: jshard.Plan


def shard(model: PyTree, mesh: Mesh, policy: Any = None, **options: Any) -> Sharded:
    """A copy of `model` laid out on `mesh`, and the plan to train it or apply it with.

    `policy` is a Policy, or what to find one by if not the model: for Linen's variables, their
    module. `options` are `make_plan`'s, such as `overrides` and `zero`.
    """
    found, config = _policy(model, policy), _config(model, policy)
    if faults := [fault for check in found.checks if (fault := check(config, mesh))]:
        raise ShardingError(f"The policy of {found.name} refuses this mesh: {'; '.join(faults)}.")
    model = replace_modules(model, found.replacements)
    transforms = table_for(found.transforms, config)
    model = _transformed(model, {pattern: each.inward for pattern, each in transforms.items()})
    plan = jshard.make_plan(model, mesh, rules_by(found, model, config), **options)
    plan.axes.require_devices()
    shardings = iter(jax.tree.leaves(plan.shardings))
    return Sharded(_each_leaf(model, lambda _, x: _copy_to(x, next(shardings))), plan)


def unshard(model: PyTree, policy: Any = None) -> PyTree:
    """Undo `shard`: the model in its own classes and shapes, whole, in the host's memory."""
    found, config = _policy(model, policy), _config(model, policy)
    transforms = table_for(found.transforms, config)
    model = _each_leaf(model, lambda _, x: to_host(x))
    model = _transformed(model, {pattern: each.outward for pattern, each in transforms.items()})
    if kept := [each for each in found.replacements if each.inward and not each.outward]:
        raise ShardingError(
            f"The policy of {found.name} cannot undo its replacement of "
            f"{kept[0].old.__qualname__}. Give that Replacement an outward function."
        )
    return replace_modules(model, [each.reversed() for each in found.replacements])


def to_host(x: Any) -> Any:
    """The whole of an array. Every process must ask for it."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        everywhere = NamedSharding(x.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
        x = jax.device_put(x, everywhere).addressable_data(0)
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = jnp.asarray(np.asarray(jax.random.key_data(x)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return np.asarray(x)


def _copy_to(x: Any, sharding: NamedSharding) -> jax.Array:
    return jax.device_put(x, sharding, may_alias=False)  # Donating it must not delete the original.


def _policy(model: PyTree, given: Any) -> Policy:
    """The one that is given, the model's own, or one made from those of the models inside it."""
    if given is not None:
        return find_policy(given)
    parts = find_parts(model)
    if not parts[0].prefix:
        return parts[0].policy
    transforms: dict[Any, Any] = {}
    checks: list[Any] = []
    for part in parts:
        if part.policy.replacements and not part.policy.family:  # `create` makes a family's.
            raise ShardingError(
                f"The policy of {part.policy.name} replaces modules, which it cannot do in "
                f"{part.prefix[:-1]} alone. Pass a Policy for the whole model."
            )
        config = config_of(part.model)
        transforms |= part.prefixed(table_for(part.policy.transforms, config))
        checks += [functools.partial(_check_part, check, config) for check in part.policy.checks]
    return Policy(model_class=type(model), rules=rules(model), transforms=transforms, checks=checks)


def _check_part(check: Callable[..., str | None], config: Any, _: Any, mesh: Mesh) -> str | None:
    return check(config, mesh)


def _config(model: PyTree, policy: Any) -> Any:
    is_module = policy is not None and not isinstance(policy, Policy | str | type)
    return config_of(policy if is_module else model)


def _transformed(model: PyTree, functions: Mapping[str, Callable[[Any], Any]]) -> PyTree:
    leaves = describe_leaves(model)
    chosen: dict[str, Callable[[Any], Any]] = {}
    for pattern, function in functions.items():
        chosen = dict.fromkeys(select("The transform", pattern, leaves), function) | chosen

    def transform(leaf: Leaf, x: Any) -> Any:
        if leaf.path not in chosen:
            return x
        return jax.vmap(chosen[leaf.path])(x) if leaf.stacked else chosen[leaf.path](x)

    return _each_leaf(model, transform)


def _each_leaf(model: PyTree, function: Callable[[Leaf, Any], Any]) -> PyTree:
    """Like `jax.tree.map`, but tied weights stay one."""
    leaves, (values, structure) = describe_leaves(model), jax.tree.flatten(model)
    mapped = jax.tree.unflatten(structure, map(function, leaves, values))
    return share_variables(mapped, {leaf.path: leaf.tied_to for leaf in leaves if leaf.tied_to})
