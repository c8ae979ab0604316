"""Llama and GPT-2 by hand in JAX, for one device: unrolled, with cuDNN attention and cuBLAS."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jshard.models.families.llama.model import LlamaConfig, rope_frequencies
from jshard.scripts.bench.peers.common import chunk_tokens, loss_scale, require_known

Params = dict[str, jax.Array]


def flat(path: str, x: Any) -> Any:
    """A weight with its heads merged, so that a projection is a matrix and a bias a vector."""
    if path.endswith("o/kernel"):
        return x.reshape(-1, x.shape[-1])
    return x.reshape(len(x), -1) if path.endswith(("kernel", "embedding")) else x.reshape(-1)


def make_step(config: Any, tx: optax.GradientTransformation, dtype: Any, device: Any) -> Any:
    require_known(config)
    on_gpu, scale = device.platform == "gpu", loss_scale(dtype.name)
    has_cudnn = on_gpu and dtype.itemsize == 2 and float(device.compute_capability) >= 8
    kernel = "cudnn" if has_cudnn else "xla"
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=kernel)

    def step(state: Any, tokens: jax.Array) -> Any:
        masters, opt_state = state
        params = optax.tree.cast(masters, dtype)
        loss, gradients = jax.value_and_grad(_loss)(params, tokens, config, attend, scale)
        gradients = jax.tree.map(lambda x: x.astype(jnp.float32) / scale, gradients)
        updates, opt_state = tx.update(gradients, opt_state, masters)
        return (optax.apply_updates(masters, updates), opt_state), loss / scale

    options = {"xla_gpu_enable_triton_gemm": False} if on_gpu else {}
    return jax.jit(step, donate_argnums=0, compiler_options=options)


def _loss(p: Params, tokens: jax.Array, config: Any, attend: Any, scale: float) -> jax.Array:
    is_llama, length = isinstance(config, LlamaConfig), tokens.shape[1]

    def linear(name: str, x: jax.Array) -> jax.Array:
        y = x @ p[f"{name}/kernel"]
        return y if is_llama else y + p[f"{name}/bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        mean = 0 if is_llama else wide.mean(-1, keepdims=True)
        variance = jnp.square(wide).mean(-1, keepdims=True) - mean**2
        y = (wide - mean) * jax.lax.rsqrt(variance + config.norm_eps) * p[f"{name}/scale"]
        return (y if is_llama else y + p[f"{name}/bias"]).astype(x.dtype)

    x = p["embed/embedding"][tokens]
    if not is_llama:
        x += p["positions/embedding"][jnp.broadcast_to(jnp.arange(length), tokens.shape)]
    for layer in (f"layers/{i}" for i in range(config.layers)):
        h = norm(f"{layer}/attn_norm", x)
        q, k, v = (
            linear(f"{layer}/attn/{name}", h).reshape(*tokens.shape, -1, config.head_dim)
            for name in "qkv"
        )
        if is_llama:
            q, k = _rotate(q, config), _rotate(k, config)
        x += linear(f"{layer}/attn/o", attend(q, k, v).reshape(*tokens.shape, -1))
        h = norm(f"{layer}/mlp_norm", x)
        up = linear(f"{layer}/mlp/up", h)
        h = jax.nn.silu(linear(f"{layer}/mlp/gate", h)) * up if is_llama else jax.nn.gelu(up)
        x += linear(f"{layer}/mlp/down", h)

    head = p["embed/embedding" if config.tied else "lm_head/kernel"]
    weights = (jnp.arange(length) < length - 1) * (scale / (tokens.size - len(tokens)))
    size = chunk_tokens(tokens.size, config.padded_vocabulary)

    def chunks(y: jax.Array) -> jax.Array:
        y = y.reshape(tokens.size, *y.shape[2:])
        y = jnp.pad(y, [(0, -tokens.size % size), *[(0, 0)] * (y.ndim - 1)])
        return y.reshape(-1, size, *y.shape[1:])

    targets, weights = jnp.roll(tokens, -1, axis=1), jnp.broadcast_to(weights, tokens.shape)
    return _head_loss(config, head, chunks(norm("norm", x)), chunks(targets), chunks(weights))


def _head_forward(config: Any, head: jax.Array, *chunks: jax.Array) -> tuple[jax.Array, Any]:
    """Both gradients are taken while a chunk's logits last, so no matmul is done twice."""
    of_head, ids = "vd" if config.tied else "dv", jnp.arange(config.padded_vocabulary)

    def body(by_head: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        x, targets, weights = chunk
        logits = jnp.einsum(f"td,{of_head}->tv", x, head).astype(jnp.float32)
        if config.vocabulary < len(ids):
            logits += jnp.where(ids < config.vocabulary, 0, -jnp.inf)
        is_target, largest = ids == targets[:, None], logits.max(-1, keepdims=True)
        log_total = jnp.log(jnp.exp(logits - largest).sum(-1, keepdims=True))
        losses = (log_total + largest)[:, 0] - jnp.where(is_target, logits, 0).sum(-1)
        by_logits = (jnp.exp(logits - largest - log_total) - is_target) * weights[:, None]
        by_logits = by_logits.astype(x.dtype)
        by_head += jnp.einsum(f"td,tv->{of_head}", x, by_logits, preferred_element_type=jnp.float32)
        return by_head, ((losses * weights).sum(), jnp.einsum(f"tv,{of_head}->td", by_logits, head))

    by_head, (losses, by_x) = jax.lax.scan(body, jnp.zeros(head.shape, jnp.float32), chunks)
    return losses.sum(), (by_head.astype(head.dtype), by_x)


def _head_backward(config: Any, gradients: Any, cotangent: jax.Array) -> Any:
    return *(x * cotangent.astype(x.dtype) for x in gradients), None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _head_loss(
    config: Any, head: jax.Array, x: jax.Array, targets: jax.Array, weights: jax.Array
) -> jax.Array:
    """The weighted cross-entropy of chunks of tokens, whose logits never exist together."""
    return _head_forward(config, head, x, targets, weights)[0]


_head_loss.defvjp(_head_forward, _head_backward)


def _rotate(x: jax.Array, config: LlamaConfig) -> jax.Array:
    angles = jnp.arange(x.shape[1])[:, None, None, None] * rope_frequencies(config)
    pairs = x.reshape(*x.shape[:-1], 2, -1).astype(jnp.float32)
    rotated = pairs * jnp.cos(angles) + pairs[..., ::-1, :] * (
        jnp.sin(angles) * np.array([[-1], [1]])
    )
    return rotated.astype(x.dtype).reshape(x.shape)
