"""LoRA under tensor parallelism, inside its projections' own matmuls and collectives.

An adapter's thin activation travels as more columns of the residual stream, and one of its factors
is more rows or columns of the weight. Apart, each would be a small collective or a pass over memory
ahead of every large one. Only that factor's gradient is taken apart, where nothing waits for it.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

import jshard
from jshard.models.layers.linear import Dense, base_weight, is_open, lora_of
from jshard.nn.activations import activation_spec, constrain_tokens, on_gradient
from jshard.sharding.scope import current_scope
from jshard.utils.partition_specs import dims_of

_ALIGNMENT = 8  # columns, for cuBLAS


def can_join(shape: tuple[int, ...], layers: Sequence[Dense]) -> bool:
    """`shape` is the residual stream's, whose width must be whole."""
    scope = current_scope()
    if not (scope and scope.axes.tensor) or scope.for_solver or scope.has_fp8:
        return False
    specs = [activation_spec(scope, name, shape) for name in ("residual", "hidden")]
    is_whole = all(spec is not None and not dims_of(spec, len(shape))[-1] for spec in specs)
    return is_whole and all(map(is_open, layers)) and any(map(lora_of, layers))


def widen_joined(x: jax.Array, layers: Sequence[Dense]) -> list[jax.Array]:
    x = jshard.constrain(x, "residual").astype(jnp.result_type(x, base_weight(layers[0])))
    like = functools.partial(constrain_tokens, width=x.shape[-1])
    adapters = [lora for layer in layers if (lora := lora_of(layer))]
    if all(lora.key is None for lora in adapters):
        thin = x @ jnp.concatenate([(a.scale * a.a[...]).astype(x.dtype) for a in adapters], -1)
    else:
        thin = jnp.concatenate([lora.scale * lora.times_a(x) for lora in adapters], -1)
    thin = like(_aligned(thin), "residual")
    both = like(like(jnp.concatenate([x, thin], -1), "residual"), "hidden")
    gathered, start, results = like(stop_gradient(thin), "hidden"), 0, []
    for layer in layers:
        weight, lora = base_weight(layer).astype(x.dtype), lora_of(layer)
        b = lora.b[...].astype(x.dtype) if lora else weight[:0]
        widths = [(start, thin.shape[-1] - start - len(b)), *[(0, 0)] * (b.ndim - 1)]
        y = _times(both, jnp.concatenate([weight, jnp.pad(stop_gradient(b), widths)]))
        if lora:
            y = _learning(_times, y, gathered[..., start : start + len(b)], b)
        results.append(layer.add_bias(y))
        start += len(b)
    return results


def narrow_joined(x: jax.Array, layer: Dense) -> jax.Array:
    lora, weight = lora_of(layer), base_weight(layer)
    assert lora
    x, width = x.astype(jnp.result_type(x, weight)), weight.shape[-1]
    a, like = lora.a[...].astype(x.dtype), functools.partial(constrain_tokens, width=width)
    matrix = jnp.concatenate([weight.astype(x.dtype), _aligned(stop_gradient(a))], -1)
    both = jnp.tensordot(x, matrix, a.ndim - 1)
    both = like(on_gradient(both, functools.partial(like, name="hidden")), "residual")

    def summed(x: jax.Array, a: jax.Array) -> jax.Array:
        thin = jnp.tensordot(x, a, a.ndim - 1)
        return like(on_gradient(thin, functools.partial(like, name="hidden")), "residual")

    thin = _learning(summed, both[..., width : width + a.shape[-1]], x, a)
    b = (lora.scale * lora.b[...]).astype(x.dtype)
    y = both[..., :width] + _times(thin, stop_gradient(b))
    # Saving `thin` for this would tie a layer's last sum to its own iteration of a scan.
    y = _learning(_times, y, summed(stop_gradient(x), stop_gradient(a)), b)
    return jshard.constrain(layer.add_bias(y), "residual")


def _times(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return jnp.tensordot(x, matrix, 1)


def _aligned(x: jax.Array) -> jax.Array:
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % _ALIGNMENT)])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _learning(
    product: Callable[..., jax.Array], y: jax.Array, x: jax.Array, factor: jax.Array
) -> jax.Array:
    """`y`, which holds `product(x, factor)` already, but with no gradient for the factor."""
    return y


_learning.defjvp(lambda product, given, dots: (given[0], dots[0] + product(given[1], dots[2])))
