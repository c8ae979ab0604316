"""Llama as someone who has never heard of jshard would write it, in Linen and in NNX."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int = 128_256
    width: int = 4096
    layers: int = 32
    heads: int = 32
    kv_heads: int = 8
    mlp_width: int = 14_336
    scan: bool = False
    remat: bool = False
    dropout: float = 0.0


def rotated(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 500_000 ** (-jnp.arange(half) / half)
    a, b, cos, sin = *jnp.split(x.astype("float32"), 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def next_token_loss(logits, tokens):
    logits = logits[:, :-1].astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


class LinenBlock(linen.Module):
    c: Config

    @linen.compact
    def __call__(self, x, mask):
        c, h = self.c, linen.RMSNorm()(x)

        def dense(name, features, axis=-1):
            return linen.DenseGeneral(features, axis, use_bias=False, name=name)

        heads = {"q": c.heads, "k": c.kv_heads, "v": c.kv_heads}
        q, k, v = (dense(name, (n, c.width // c.heads))(h) for name, n in heads.items())
        k, v = (jnp.repeat(y, c.heads // c.kv_heads, 2) for y in (rotated(k), v))
        x += dense("o", c.width, (-2, -1))(linen.dot_product_attention(rotated(q), k, v, mask=mask))
        h = linen.RMSNorm()(x)
        h = linen.silu(dense("gate", c.mlp_width)(h)) * dense("up", c.mlp_width)(h)
        return x + linen.Dropout(c.dropout, deterministic=False)(dense("down", c.width)(h)), None


class LinenLlama(linen.Module):
    c: Config

    @linen.compact
    def __call__(self, tokens):
        c, mask = self.c, linen.make_causal_mask(tokens)
        x = linen.Embed(c.vocabulary, c.width)(tokens)
        block = linen.remat(LinenBlock) if c.remat else LinenBlock
        if c.scan:
            options = {"variable_axes": {"params": 0}, "in_axes": linen.broadcast}
            rngs = {"params": True, "dropout": True}
            x, _ = linen.scan(block, split_rngs=rngs, length=c.layers, **options)(c)(x, mask)
        for _ in range(0 if c.scan else c.layers):
            x, _ = block(c)(x, mask)
        return linen.Dense(c.vocabulary, use_bias=False)(linen.RMSNorm()(x))


def in_linen(c):
    """The function that builds its parameters, and its loss."""

    def loss_fn(params, batch):
        logits = LinenLlama(c).apply(params, batch["tokens"], rngs={"dropout": jax.random.key(1)})
        return next_token_loss(logits, batch["tokens"])

    return lambda: LinenLlama(c).init(jax.random.key(0), jnp.zeros((1, 8), int)), loss_fn


class NnxBlock(nnx.Module):
    def __init__(self, c, rngs):
        def linear(*sizes):
            return nnx.Linear(*sizes, use_bias=False, rngs=rngs)

        self.head_dim = c.width // c.heads
        self.q, self.o = linear(c.width, c.width), linear(c.width, c.width)
        self.k, self.v = (linear(c.width, c.kv_heads * self.head_dim) for _ in range(2))
        self.gate, self.up = linear(c.width, c.mlp_width), linear(c.width, c.mlp_width)
        self.down = linear(c.mlp_width, c.width)
        self.first, self.second = (nnx.RMSNorm(c.width, rngs=rngs) for _ in range(2))
        self.dropout = nnx.Dropout(c.dropout, rngs=rngs if c.dropout else None)

    def __call__(self, x):
        h = self.first(x)
        q, k, v = (f(h).reshape(*x.shape[:2], -1, self.head_dim) for f in (self.q, self.k, self.v))
        heads = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += self.o(heads.reshape(x.shape))
        h = self.second(x)
        return x + self.dropout(self.down(nnx.silu(self.gate(h)) * self.up(h)))


class NnxLlama(nnx.Module):
    def __init__(self, c, rngs):
        self.embed, self.c = nnx.Embed(c.vocabulary, c.width, rngs=rngs), c
        if c.scan:
            keys = jax.random.split(rngs(), c.layers)
            self.layers = nnx.vmap(lambda key: NnxBlock(c, nnx.Rngs(key)))(keys)
        else:
            self.layers = nnx.List([NnxBlock(c, rngs) for _ in range(c.layers)])
        self.norm = nnx.RMSNorm(c.width, rngs=rngs)
        self.head = nnx.Linear(c.width, c.vocabulary, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        block = nnx.remat(NnxBlock.__call__) if self.c.remat else NnxBlock.__call__
        if self.c.scan:
            x = nnx.scan(block, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.layers, x)
        for layer in () if self.c.scan else self.layers:
            x = block(layer, x)
        return self.head(self.norm(x))


def in_nnx(c):
    def loss_fn(model, batch):
        return next_token_loss(model(batch["tokens"]), batch["tokens"])

    return lambda: NnxLlama(c, nnx.Rngs(0)), loss_fn
