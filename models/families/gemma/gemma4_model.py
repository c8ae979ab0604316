"""Gemma 4. It may have shared keys, an input for each layer, and experts beside each MLP."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jshard
from jshard.models.families.gemma.model import GeGLU
from jshard.models.families.llama.model import rope_frequencies, rotate, rotation_of
from jshard.models.families.mixture.model import (
    Experts,
    MixtureBlock,
    MixtureConfig,
    MixtureOfExperts,
)
from jshard.models.layers.linear import Buffer, Matrix, dense, normal, weight_of
from jshard.models.layers.mixers import Mixer, Mixing, SoftmaxAttention
from jshard.models.layers.norms import unit_rms
from jshard.models.layers.projections import add, look_up, narrow, widen
from jshard.nn import Routing, route
from jshard.nn.mixture.routing import router_logits
from jshard.utils.errors import require_count


@dataclasses.dataclass(frozen=True)
class SharingAttention(SoftmaxAttention):
    """Later layers of its kind attend to its keys and values."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4Config(MixtureConfig):
    full_head_dim: int  # of the layers with no window
    full_kv_heads: int
    turning_share: float = 1.0  # of those layers' pairs of dimensions: the others stand still
    keys_are_values: bool = False  # in those layers, but for their norms and the rotation
    borrowing: int = 0  # how many layers at the end have no keys and values of their own
    doubles_mlp: bool = False  # in the borrowing layers
    input_width: int = 0  # of the embedding that each layer has for itself
    input_vocabulary: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("global_head_dim", self.full_head_dim)
        require_count("num_global_key_value_heads", self.full_kv_heads)
        kinds = [self.window_of(i) for i in range(self.layers)]
        if not 0 <= self.borrowing < self.layers or set(kinds) != set(kinds[: self.lenders]):
            raise jshard.ShardingError(
                f"num_kv_shared_layers={self.borrowing} leaves a type of layer with no keys."
            )
        if self.input_width and self.input_vocabulary < self.vocabulary:
            raise jshard.ShardingError(
                f"vocab_size_per_layer_input={self.input_vocabulary} is less than the vocabulary "
                f"of {self.vocabulary}, and jshard does not grow the layers' own embeddings."
            )

    @property
    def lenders(self) -> int:
        return self.layers - self.borrowing

    def options_of(self, layer: int) -> dict[str, Hashable]:
        is_full, has_keys = self.window_of(layer) is None, layer < self.lenders
        kv_heads = self.full_kv_heads if is_full else self.kv_heads
        return {
            "head_dim": self.full_head_dim if is_full else self.head_dim,
            "kv_heads": kv_heads if has_keys else 0,
            "has_values": has_keys and not (is_full and self.keys_are_values),
            "mlp_width": self.mlp_width * (2 if self.doubles_mlp and not has_keys else 1),
        }

    def cache_of(self, layer: int) -> int:
        earlier = range(min(layer, self.lenders - 1), -1, -1)
        return next(i for i in earlier if self.window_of(i) == self.window_of(layer))

    def mixer_of(self, layer: int) -> Mixer:
        is_lent = layer in map(self.cache_of, range(self.lenders, self.layers))
        window, kind = self.window_of(layer), SharingAttention if is_lent else SoftmaxAttention
        return kind(window, self.attention_dropout, 1.0, rotation=1 if window else 0)

    def mixing_flops(self, layer: int, seq: int) -> int:
        head_dim = self.head_dim if self.window_of(layer) else self.full_head_dim
        return super().mixing_flops(layer, seq) // self.head_dim * head_dim

    def share_used(self, path: str) -> float:
        return 0 if path.endswith("/input/embed/embedding") else super().share_used(path)


class Stream(NamedTuple):
    """What passes from layer to layer. Every array has the batch first."""

    x: jax.Array
    lent: dict[Any, tuple[jax.Array, jax.Array]]  # keys and values, by the mixer's rotation
    first: tuple[jax.Array, ...]  # for the layers' inputs: tokens, embedding, and one norm's scale


def _norm(c: Gemma4Config, rngs: nnx.Rngs, width: int = 0) -> nnx.RMSNorm:
    return nnx.RMSNorm(width or c.width, epsilon=c.norm_eps, rngs=rngs)


class Gemma4Attention(nnx.Module):
    def __init__(
        self, c: Gemma4Config, rngs: nnx.Rngs, head_dim: int, kv_heads: int, has_values: bool
    ) -> None:
        self.kv_heads, self.has_values, self.epsilon = kv_heads, has_values, c.norm_eps
        self.q = dense(c.width, (c.heads, head_dim), rngs, bias=c.qkv_bias)
        self.q_norm = _norm(c, rngs, head_dim)
        if kv_heads:
            self.k = dense(c.width, (kv_heads, head_dim), rngs, bias=c.qkv_bias)
            self.k_norm = _norm(c, rngs, head_dim)
        if has_values:
            self.v = dense(c.width, (kv_heads, head_dim), rngs, bias=c.qkv_bias)
        scale = (2 * c.layers) ** -0.5
        self.o = dense((c.heads, head_dim), c.width, rngs, bias=c.out_bias, scale=scale)

    def __call__(self, x: jax.Array, cos: Any, sin: Any, mixing: Mixing, lent: Any) -> Any:
        kind = mixing.mixer.rotation
        if self.kv_heads:
            q, k, *values = widen(x, self.q, self.k, *([self.v] if self.has_values else []))
            v = unit_rms(values[0] if values else k, self.epsilon).astype(k.dtype)
            k = rotate(self.k_norm(k), cos, sin)
        else:
            [q], (k, v) = widen(x, self.q), lent[kind]
        if isinstance(mixing.mixer, SharingAttention):
            copies = k.shape[2] // self.kv_heads  # `widen` may repeat them.
            lent = {
                **lent,
                kind: tuple(y[:, :, ::copies].astype(lent[kind][0].dtype) for y in (k, v)),
            }
        return narrow(mixing(rotate(self.q_norm(q), cos, sin), k, v), self.o), lent


class Gemma4Mixture(nnx.Module):
    def __init__(self, c: Gemma4Config, rngs: nnx.Rngs) -> None:
        self.top_k, self.epsilon = c.top_k, c.norm_eps
        self.router, self.experts = Matrix((c.width, c.experts), rngs), Experts(c, rngs)
        self.router_scale = nnx.Param(jnp.ones(c.width))
        self.expert_scale = nnx.Param(jnp.ones(c.experts))
        self.in_norm, self.out_norm, self.beside_norm = (_norm(c, rngs) for _ in range(3))

    def __call__(
        self, x: jax.Array, beside: jax.Array, mask: Any = None, **options: Any
    ) -> tuple[jax.Array, Routing]:
        """`beside` is what the MLP made of `x`."""
        scaled = unit_rms(x, self.epsilon) * self.router_scale[...] * x.shape[-1] ** -0.5
        logits = router_logits(scaled, weight_of(self.router))
        chosen, weights, routing = route(logits, top_k=self.top_k, mask=mask)
        is_chosen = chosen[..., None] == jnp.arange(logits.shape[-1])
        weights *= jnp.where(is_chosen, self.expert_scale[...], 0).sum(-1)
        y = self.experts(self.in_norm(x), chosen, weights, activation=jax.nn.gelu, **options)
        return self.beside_norm(beside) + self.out_norm(y), routing


class LayerInput(nnx.Module):
    """A checkpoint has one table and one projection for all layers. Each has its own columns."""

    def __init__(self, c: Gemma4Config, rngs: nnx.Rngs) -> None:
        self.epsilon, self.pad_token = c.norm_eps, c.pad_token
        self.embed = nnx.Embed(
            c.input_vocabulary, c.input_width, embedding_init=normal(), rngs=rngs
        )
        self.projection, self.gate = (dense(c.width, c.input_width, rngs) for _ in range(2))
        self.down, self.norm = dense(c.input_width, c.width, rngs), _norm(c, rngs)

    def __call__(
        self, x: jax.Array, tokens: jax.Array, first: jax.Array, scale: jax.Array
    ) -> jax.Array:
        own = look_up(weight_of(self.embed), tokens)
        if self.pad_token is not None:
            own = jnp.where(tokens[..., None] == self.pad_token, jax.lax.stop_gradient(own), own)
        projected = unit_rms(self.projection(first) * x.shape[-1] ** -0.5, self.epsilon) * scale
        given = ((projected + own * own.shape[-1] ** 0.5) * 0.5**0.5).astype(x.dtype)
        return self.norm(self.down(jax.nn.gelu(self.gate(x)) * given))


class Gemma4Block(MixtureBlock):
    def __init__(self, c: Gemma4Config, rngs: nnx.Rngs, mlp_width: int, **attention: Any) -> None:
        self.attn = Gemma4Attention(c, rngs, **attention)
        self.mlp = GeGLU(dataclasses.replace(c, mlp_width=mlp_width), rngs)
        self.attn_norm, self.attn_out_norm = _norm(c, rngs), _norm(c, rngs)
        self.mlp_norm, self.mlp_out_norm = _norm(c, rngs), _norm(c, rngs)
        if c.experts:
            self.mixture = Gemma4Mixture(c, rngs)
        if c.input_width:
            self.input = LayerInput(c, rngs)
        self.output_scale = Buffer(jnp.ones(1))

    def routed(self, x: Any, cos: Any, sin: Any, mixing: Mixing, **options: Any) -> Any:
        (x, lent, first), routing = x, None
        update, lent = self.attn(self.attn_norm(x), cos, sin, mixing, lent)
        x = add(x, self.attn_out_norm(update))
        update = self.mlp(self.mlp_norm(x))
        if hasattr(self, "mixture"):
            update, routing = self.mixture(x, update, **options)
        x = add(x, self.mlp_out_norm(update))
        if first:
            x = add(x, self.input(x, *first))
        return Stream((x * self.output_scale[...]).astype(x.dtype), lent, first), routing


class Gemma4(MixtureOfExperts):
    block_type = Gemma4Block

    def __init__(self, config: Gemma4Config, rngs: nnx.Rngs, *, scan: bool = False) -> None:
        super().__init__(config, rngs, scan=scan)
        if config.input_width:
            self.input_norm: Any = _norm(config, rngs, config.input_width)

    def start(self, tokens: jax.Array) -> Stream:
        c, lent, first = self.config, {}, tuple[jax.Array, ...]()
        x = super().start(tokens) * c.width**0.5
        for layer in map(c.cache_of, range(c.lenders, c.layers)):
            own = c.options_of(layer)
            zeros = jnp.zeros((*tokens.shape, own["kv_heads"], own["head_dim"]), x.dtype)
            lent[c.mixer_of(layer).rotation] = zeros, zeros
        if c.input_width:
            scale = jnp.broadcast_to(self.input_norm.scale[...], (len(x), 1, c.input_width))
            first = tokens, x, scale
        return Stream(x, lent, first)

    def finish(self, x: Stream) -> jax.Array:
        return super().finish(x.x)

    def rotation(self, positions: jax.Array) -> tuple[jax.Array, ...]:
        c = self.config
        frequencies = rope_frequencies(dataclasses.replace(c, head_dim=c.full_head_dim))
        is_turning = np.arange(len(frequencies)) < c.turning_share * c.full_head_dim // 2
        angles = positions[..., None, None] * np.where(is_turning, frequencies, 0)
        return jnp.cos(angles), jnp.sin(angles), *rotation_of(c.local_rope, positions)
