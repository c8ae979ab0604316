"""A model's layers, as a list or as stacks to scan.

Layers that are all alike make one stack, `layers/...`. Otherwise there is a stack for each kind of
weights, `layers/stack0/...` and so on, in the order in which the kinds first occur.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jshard.models.layers.config import Config
from jshard.sharding.specs import one_layer
from jshard.utils.errors import ShardingError
from jshard.utils.patterns import fold
from jshard.utils.runtime.dispatch import paced
from jshard.utils.trees import Leaf, is_variable

_STACK = re.compile(r"layers/(?:(stack\d+)/)?")


@functools.lru_cache(maxsize=64)
def stacks_of(config: Config) -> dict[str, list[int]]:
    """The layers of each stack, by its name."""
    kinds: dict[Any, list[int]] = {}
    for layer in range(config.layers):
        kinds.setdefault(tuple(config.options_of(layer).items()), []).append(layer)
    return {f"stack{i}": layers for i, layers in enumerate(kinds.values())}


def order_of(config: Config, layers: Any) -> list[str] | None:
    """For `run_layers`."""
    if not isinstance(layers, nnx.Dict):
        return None
    names = {layer: name for name, own in stacks_of(config).items() for layer in own}
    return [names[layer] for layer in range(config.layers)]


def layers_of(leaf: Leaf, config: Config) -> list[int]:
    """Those whose weights are in `leaf`. It is empty for a weight outside the layers."""
    if leaf.stacked and (found := _STACK.match(leaf.path)):
        return stacks_of(config)[found[1]] if found[1] else list(range(config.layers))
    return [int(name) for name in leaf.path.split("/")[1:2] if name.isdecimal()]


def any_layer(leaf: Leaf) -> str:
    """The leaf's path with `*` for its layer, stacked or not."""
    return _STACK.sub("layers/*/", leaf.path, 1) if leaf.stacked else fold(leaf.path)


def make_layers(
    block: Callable[..., nnx.Module], config: Config, key: jax.Array, scan: bool
) -> Any:
    """The same weights either way."""

    def build(like: int, key: jax.Array) -> nnx.Module:
        return block(config, nnx.Rngs(key), **config.options_of(like))

    keys, stacks = jax.random.split(key, config.layers), stacks_of(config).values()
    builds = [functools.partial(build, own[0]) for own in stacks]
    if scan:
        pairs = zip(builds, stacks, strict=True)
        return _named(config, [jax.vmap(each)(keys[jnp.array(own)]) for each, own in pairs])
    jitted = {i: each for each, own in zip(map(jax.jit, builds), stacks, strict=True) for i in own}
    return nnx.List([jitted[i](key) for i, key in enumerate(keys)])


def can_stack(layers: Sequence[Any]) -> bool:
    shapes = {tuple(map(jnp.shape, jax.tree.leaves(layer))) for layer in layers}
    return len(shapes) == len(set(map(jax.tree.structure, layers))) == 1


def stacked(config: Config, layers: nnx.List[Any]) -> Any:
    groups = [[layers[i] for i in own] for own in stacks_of(config).values()]
    if not all(map(can_stack, groups)):
        raise ShardingError("The layers' weights differ, so they cannot be scanned.")
    return _named(config, [jax.tree.map(lambda *xs: paced(jnp.stack(xs)), *own) for own in groups])


def _layers_of(stack: Any) -> Sequence[Any]:
    if not isinstance(stack, jax.ShapeDtypeStruct):
        return list(paced(jnp.unstack(stack)))
    sharding = stack.sharding and stack.sharding.update(spec=one_layer(stack.sharding.spec))
    return [stack.update(shape=stack.shape[1:], sharding=sharding)] * stack.shape[0]


def unstacked(config: Config, layers: Any) -> nnx.List[Any]:
    found = {}
    for name, own in stacks_of(config).items():
        stack = layers[name] if isinstance(layers, nnx.Dict) else layers
        arrays, structure = jax.tree.flatten(stack)
        for i, *values in zip(own, *(_layers_of(x) for x in arrays), strict=True):
            found[i] = jax.tree.unflatten(structure, values)
            for variable in jax.tree.leaves(found[i], is_variable):
                variable.del_metadata("stacked")
    return nnx.List([found[i] for i in range(config.layers)])


def _named(config: Config, stacks: list[Any]) -> Any:
    for variable in jax.tree.leaves(stacks, is_variable):
        variable.set_metadata(stacked=True)
    return stacks[0] if len(stacks) == 1 else nnx.Dict(zip(stacks_of(config), stacks, strict=True))
