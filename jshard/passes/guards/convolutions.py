"""Keep convolutions and pooling out of the layouts that XLA partitions wrongly.

- With grouped channels, XLA may abort or give wrong values, on every supported jax. `vmap` over
  kernels makes such groups. So jshard splits a grouped convolution itself.
- On jax 0.10.2, an image that is split by pixel can give gradients several times too large.
- On every supported jax, the gradient of max pooling is wrong where windows span two shards.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from jax.extend.core import primitives
from jax.sharding import PartitionSpec

from jshard.ir.program import Program
from jshard.ir.substitution import Substitution
from jshard.passes.signature import Signature
from jshard.sharding.axes import Axes
from jshard.utils.partition_specs import spec_of

CAN_SPLIT_PIXELS = jax.__version_info__ >= (0, 12)  # Checked on 0.10.2 and 0.12.1.
# The forward operations too, since `jshard.apply` may be differentiated after the passes have run.
_POOLS = (
    primitives.reduce_window_max_p,
    primitives.reduce_window_min_p,
    primitives.select_and_scatter_add_p,
)


def guard_convolutions(program: Program, signature: Signature) -> Program:
    axes = signature.plan.axes
    pools = {pool.name: functools.partial(_pool, axes, pool) for pool in _POOLS}
    convolve = functools.partial(_convolve, axes)
    return Substitution({"conv_general_dilated": convolve, **pools}).in_program(program)


def _convolve(axes: Axes, params: Mapping[str, Any], *operands: jax.Array) -> jax.Array:
    params = {**params, "out_sharding": None}
    convolve = functools.partial(jax.lax.conv_general_dilated, **params)
    if axes.mesh.size == 1:
        return convolve(*operands)
    if params["feature_group_count"] * params["batch_group_count"] > 1:
        return _on_shards(convolve, axes, params, *operands)
    if CAN_SPLIT_PIXELS:
        return convolve(*operands)

    def whole_pixels(x: jax.Array, dims: tuple[int, ...]) -> jax.Array:
        return _whole(axes, x, dims[2:])

    dims = params["dimension_numbers"]
    return whole_pixels(convolve(*map(whole_pixels, operands, dims)), dims.out_spec)


def _pool(axes: Axes, primitive: Any, params: Mapping[str, Any], *operands: jax.Array) -> jax.Array:
    windows = zip(
        params["window_dimensions"], params["window_strides"], params["padding"], strict=True
    )
    pixels = [i for i, window in enumerate(windows) if window != (1, 1, (0, 0))]
    pooled = primitive.bind(*(_whole(axes, x, pixels) for x in operands), **params)
    return _whole(axes, pooled, pixels)


def _whole(axes: Axes, x: jax.Array, pixels: Collection[int]) -> jax.Array:
    """`x` with these dimensions not split, and the others left to XLA."""
    spec = [None if i in pixels else PartitionSpec.UNCONSTRAINED for i in range(x.ndim)]
    sharding = jax.sharding.NamedSharding(axes.mesh, PartitionSpec(*spec))
    with jax.named_scope(f"whole_pixels[jax {jax.__version__}]"):
        return jax.lax.with_sharding_constraint(x, sharding)


def _on_shards(
    convolve: Callable[..., jax.Array],
    axes: Axes,
    params: Mapping[str, Any],
    image: jax.Array,
    kernel: jax.Array,
) -> jax.Array:
    """The batch's axes split the examples if they can. Any axis left over splits the groups."""
    dims = params["dimension_numbers"]
    # A kernel's gradient has its groups in the image's batch dimension, and sums over examples.
    is_summed = params["batch_group_count"] > 1
    count = "batch_group_count" if is_summed else "feature_group_count"
    examples = image.shape[dims.lhs_spec[is_summed]]
    by_example = axes.wide(axes.batch_for(examples))
    by_group: tuple[str, ...] = ()
    for name in axes.wide((*axes.batch, *axes.tensor)):
        if name not in by_example and params[count] % axes.size((*by_group, name)) == 0:
            by_group += (name,)

    def local(image: jax.Array, kernel: jax.Array) -> jax.Array:
        result = convolve(image, kernel, **{count: params[count] // axes.size(by_group)})
        return jax.lax.psum(result, by_example) if is_summed and by_example else result

    if is_summed:
        splits = [(by_group, by_example), (by_group, by_example), ((), by_group)]
    else:
        splits = [(by_example, by_group), (by_group, ()), (by_example, by_group)]
    *in_specs, out_spec = (
        spec_of([dict(zip(own, split, strict=False)).get(i, ()) for i in range(image.ndim)])
        for own, split in zip(dims, splits, strict=True)
    )
    run = jax.shard_map(local, mesh=axes.mesh, in_specs=tuple(in_specs), out_specs=out_spec)
    return run(image, kernel)
