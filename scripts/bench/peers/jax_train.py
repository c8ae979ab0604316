"""Llama and GPT-2 by hand in JAX, for one device: unrolled, with cuDNN attention and cuBLAS."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jshard.models.llama.model import LlamaConfig, rope_frequencies

Params = dict[str, jax.Array]


def flat(path: str, x: Any) -> Any:
    """A weight with its heads merged, so that a projection is a matrix and a bias a vector."""
    if path.endswith("o/kernel"):
        return x.reshape(-1, x.shape[-1])
    return x.reshape(len(x), -1) if path.endswith(("kernel", "embedding")) else x.reshape(-1)


def make_step(config: Any, tx: optax.GradientTransformation, dtype: Any, *, on_gpu: bool) -> Any:
    kernel = "cudnn" if on_gpu and dtype.itemsize == 2 else "xla"
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=kernel)

    def step(state: Any, tokens: jax.Array) -> Any:
        masters, opt_state = state
        params = optax.tree.cast(masters, dtype)
        loss, gradients = jax.value_and_grad(_loss)(params, tokens, config, attend)
        updates, opt_state = tx.update(optax.tree.cast(gradients, jnp.float32), opt_state, masters)
        return (optax.apply_updates(masters, updates), opt_state), loss

    options = {"xla_gpu_enable_triton_gemm": False} if on_gpu else {}
    return jax.jit(step, donate_argnums=0, compiler_options=options)


def _loss(p: Params, tokens: jax.Array, config: Any, attend: Any) -> jax.Array:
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

    head = p["embed/embedding"].T if config.tied else p["lm_head/kernel"]
    ids = np.arange(head.shape[1])
    logits = (norm("norm", x) @ head).astype(jnp.float32)
    logits += np.where(ids < config.vocabulary, 0, -np.inf).astype(np.float32)
    is_target = ids == jnp.roll(tokens, -1, axis=1)[..., None]
    return jnp.mean(
        (jax.nn.logsumexp(logits, -1) - jnp.where(is_target, logits, 0).sum(-1))[:, :-1]
    )


def _rotate(x: jax.Array, config: LlamaConfig) -> jax.Array:
    angles = jnp.arange(x.shape[1])[:, None, None, None] * rope_frequencies(config)
    pairs = x.reshape(*x.shape[:-1], 2, -1).astype(jnp.float32)
    turned = pairs * jnp.cos(angles) + pairs[..., ::-1, :] * (
        jnp.sin(angles) * np.array([[-1], [1]])
    )
    return turned.astype(x.dtype).reshape(x.shape)
