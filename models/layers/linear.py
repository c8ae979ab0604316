"""Linear maps: a projection, a table or a stack of experts, perhaps quantized or with LoRA.

Other code reads a weight through `base_weight`, `lora_of` and `weight_of`, and never by its name.
"""

import contextlib
import contextvars
import functools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jshard.models.layers.sequence_chunks import by_token
from jshard.nn import ExpertMatrix
from jshard.utils.trees import is_scales, is_variable, nodes_with_paths, variables_by_path

# With more, each group's sums take longer to write than a wide weight does.
_FEW_TOKENS = 16
_OF_PRESETS = 0.02, True
_INITIALIZATION = contextvars.ContextVar("initialization", default=_OF_PRESETS)


@functools.cache  # A module's attributes are compared whenever two trees are.
def normal(scale: float = 1.0) -> Callable[..., jax.Array]:
    """`scale` is below 1 for a projection into the residual stream, as in GPT-2."""

    def initial(key: jax.Array, shape: Any, dtype: Any = jnp.float32) -> jax.Array:
        deviation, is_scaled = _INITIALIZATION.get()
        return nnx.initializers.normal(deviation * (scale if is_scaled else 1))(key, shape, dtype)

    return initial


@contextlib.contextmanager
def initialization(deviation: float, scales_residuals: bool) -> Iterator[None]:
    """Of the matrices and tables that are made inside it."""
    before = _INITIALIZATION.set((deviation, scales_residuals))
    try:
        yield
    finally:
        _INITIALIZATION.reset(before)


def zeros_unless_configured(size: int, rngs: nnx.Rngs) -> jax.Array:
    """Drawn only inside `initialization`. A LoRA run on a preset makes its weights again."""
    if _INITIALIZATION.get() is _OF_PRESETS:
        return jnp.zeros(size)
    return normal()(rngs.params(), (size,))


class Frozen(nnx.Variable[Any]):
    """A weight that is not an `nnx.Param`, and so is not trained."""


class Buffer(nnx.Variable[Any]):
    """Numbers of a checkpoint that no gradient trains. They stay in float32."""


def buffer_paths(model: Any) -> set[str]:
    return {path for path, x in variables_by_path(model).items() if isinstance(x, Buffer)}


@by_token
class Adapter(nnx.Module):
    """LoRA's update of a matrix, `scale * a @ b`. A module that has one calls it `lora`."""

    key: jax.Array | None = None  # until `with_dropout` gives a copy one

    def __init__(
        self, a: jax.Array, b: jax.Array, scale: float, *, stacked: bool, dropout: float = 0.0
    ) -> None:
        metadata: dict[str, Any] = {"stacked": True} if stacked else {}
        self.a, self.b = nnx.LoRAParam(a, **metadata), nnx.LoRAParam(b, **metadata)
        self.scale, self.dropout = scale, dropout
        self.tokens: tuple[int, ...] = ()  # if one factor only picks their rows

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.times_b(self.scale * self.times_a(x))

    def times_a(self, x: jax.Array) -> jax.Array:
        x = drop(x, self.key, self.dropout)[0]
        return jnp.tensordot(x, self.a[...].astype(x.dtype), self.a.ndim - 1)

    def times_b(self, thin: jax.Array) -> jax.Array:
        return jnp.tensordot(thin, self.b[...].astype(thin.dtype), 1)


class Matrix(nnx.Module):
    """A weight that an operation takes whole, as a router's or a stack of experts' is."""

    def __init__(
        self, shape: tuple[int, ...], rngs: nnx.Rngs, scale: float = 1.0, *, bias: bool = False
    ) -> None:
        self.kernel = nnx.Param(normal(scale)(rngs.params(), shape, jnp.float32))
        if bias:
            self.bias = nnx.Param(jnp.zeros((*shape[:-2], shape[-1])))

    def for_experts(self) -> ExpertMatrix:
        lora = lora_of(self)
        factors = (lora.a[...], lora.scale * lora.b[...]) if lora else None
        return ExpertMatrix(base_weight(self), bias_of(self), factors)


@by_token
class Dense(nnx.LinearGeneral):
    scales: Frozen  # only if it is quantized

    def __call__(self, x: jax.Array, out_sharding: None = None) -> jax.Array:
        y = self.product(x)
        if lora := lora_of(self):  # Unmerged, so the weight's gradient is never made.
            y += lora(x.astype(y.dtype))
        return self.add_bias(y)

    def product(self, x: jax.Array) -> jax.Array:
        rank, is_narrow = len(self.in_features), hasattr(self, "scales")
        if is_narrow and math.prod(x.shape[:-rank]) <= _FEW_TOKENS:
            return self._by_groups(x)
        weight = base_weight(self)
        dtype = x.dtype if is_narrow else jnp.result_type(x, weight)
        return jnp.tensordot(x.astype(dtype), weight.astype(dtype), rank)

    def _by_groups(self, x: jax.Array) -> jax.Array:
        """XLA's matmul then reads the integers itself, and no wide weight is written."""
        tokens, outputs = x.shape[: -len(self.in_features)], math.prod(self.out_features)
        scales = self.scales[...].reshape(-1, outputs)
        integers = self.kernel[...].reshape(len(scales), -1, outputs).astype(x.dtype)
        groups = x.reshape(count := math.prod(tokens), len(scales), -1)
        # For one token, XLA would write every product out and then add them up.
        groups = jnp.pad(groups, [(0, int(count == 1)), (0, 0), (0, 0)])
        sums = jnp.einsum("tgi,gio->tgo", groups, integers, preferred_element_type=jnp.float32)
        return (sums * scales).sum(1)[:count].astype(x.dtype).reshape(*tokens, *self.out_features)

    def add_bias(self, y: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        """`bias` stands for its own, where that has been repeated."""
        if self.bias is None:
            return y
        bias = self.bias[...] if bias is None else bias
        # cuBLAS adds a bias inside its kernel only if that is a vector.
        return (y.reshape(*y.shape[: -bias.ndim], -1) + bias.reshape(-1)).reshape(y.shape)


def dense(
    inputs: int | tuple[int, ...],
    outputs: int | tuple[int, ...],
    rngs: nnx.Rngs,
    *,
    bias: bool = False,
    scale: float = 1.0,
) -> Dense:
    axis = -1 if isinstance(inputs, int) else tuple(range(-len(inputs), 0))
    return Dense(inputs, outputs, axis=axis, use_bias=bias, kernel_init=normal(scale), rngs=rngs)


def base_weight(module: Any) -> jax.Array:
    """Without LoRA. Its variable may store it in any form, so long as indexing gives the array."""
    stored = jnp.asarray(
        (module.embedding if isinstance(module, nnx.Embed) else module.kernel)[...]
    )
    return widened(stored, module.scales[...]) if hasattr(module, "scales") else stored


def widened(integers: Any, scales: Any, xp: Any = jnp) -> Any:
    """A quantized weight in its scales' dtype. `xp` is the array library."""
    pairs = [
        (groups, size // groups) for size, groups in zip(integers.shape, scales.shape, strict=True)
    ]
    spread = xp.expand_dims(scales, tuple(range(1, 2 * scales.ndim, 2)))
    spread = xp.broadcast_to(spread, [n for pair in pairs for n in pair]).reshape(integers.shape)
    return integers.astype(scales.dtype) * spread


def is_quantized(tree: Any) -> bool:
    return any(map(is_scales, variables_by_path(tree)))


def lora_of(module: Any) -> Adapter | None:
    return getattr(module, "lora", None)


def weight_of(module: Any) -> jax.Array:
    """With LoRA added, for uses that are not a call of its module."""
    weight, lora = base_weight(module), lora_of(module)
    if lora is None:
        return weight
    update = lora_product(module, lora.a[...], lora.b[...])
    return weight + (lora.scale * update).astype(weight.dtype)


def lora_product(module: Any, a: Any, b: Any, xp: Any = jnp) -> Any:
    """Each expert has factors of its own. `xp` is the array library."""
    return a @ b if isinstance(module, Matrix) else xp.tensordot(a, b, 1)


def bias_of(module: Matrix) -> jax.Array | None:
    return module.bias[...] if hasattr(module, "bias") else None


def drop(x: jax.Array, key: jax.Array | None, rate: float) -> tuple[jax.Array, jax.Array | None]:
    """Dropout, and the key for the next one."""
    if key is None or rate == 0:
        return x, key
    key, now = jax.random.split(key)
    return jnp.where(jax.random.bernoulli(now, rate, x.shape), 0, x / (1 - rate)), key


def adapters_in(tree: Any) -> dict[str, Adapter]:
    nodes = nodes_with_paths(tree, lambda node: isinstance(node, Adapter))
    return {path: node for path, node in nodes if isinstance(node, Adapter)}


def has_dropout(tree: Any) -> bool:
    """Whether any of its adapters does."""
    return any(adapter.dropout for adapter in adapters_in(tree).values())


def with_dropout(module: Any, key: jax.Array | None) -> Any:
    """A copy with the same variables, in which each adapter has a key for its dropout."""
    if key is None or not has_dropout(module):
        return module
    copy = jax.tree.map(lambda x: x, module, is_leaf=is_variable)
    for path, adapter in adapters_in(copy).items():
        adapter.key = nnx.data(jax.random.fold_in(key, zlib.crc32(path.encode())))
    return copy


def is_open(module: Any) -> bool:
    """Whether a projection may be taken apart. One that a user has put in its place is called."""
    return type(module) is Dense and type(lora_of(module)) in (Adapter, type(None))
