"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the rest."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
from flax import nnx

from jshard.models.families.llama.model import Attention
from jshard.models.families.mixture.model import MixtureBlock, MixtureConfig, MixtureOfExperts
from jshard.models.layers.delta_net import DeltaNet, DeltaRule, DeltaShape
from jshard.models.layers.linear import dense
from jshard.models.layers.mixers import Mixer, Mixing
from jshard.models.layers.norms import OffsetNorm
from jshard.models.layers.projections import add, narrow, widen
from jshard.models.layers.sequence_chunks import by_token


@dataclasses.dataclass(frozen=True, kw_only=True)
class HybridConfig(MixtureConfig):
    """Its `full_layers` have softmax attention."""

    qk_norm: bool = True
    delta: DeltaShape

    def options_of(self, layer: int) -> dict[str, Hashable]:
        own: Any = {} if layer in self.full_layers else {"attention_type": DeltaNet}
        return super().options_of(layer) | own

    def mixer_of(self, layer: int) -> Mixer:
        return super().mixer_of(layer) if layer in self.full_layers else DeltaRule(rotation=None)

    def mixing_flops(self, layer: int, seq: int) -> int:
        return super().mixing_flops(layer, seq) if layer in self.full_layers else self.delta.flops


@by_token
class GatedAttention(Attention):
    norm_type = OffsetNorm

    def __init__(self, c: HybridConfig, rngs: nnx.Rngs) -> None:
        super().__init__(c, rngs)
        self.gate = dense(c.width, (c.heads, c.head_dim), rngs, bias=c.qkv_bias)

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array, mixing: Mixing) -> jax.Array:
        gate, *qkv = widen(x, self.gate, self.q, self.k, self.v)
        return narrow(self.attend(qkv, cos, sin, mixing) * jax.nn.sigmoid(gate), self.o)


@by_token
class HybridBlock(MixtureBlock):
    norm_type, attention_type = OffsetNorm, GatedAttention

    def __init__(self, c: HybridConfig, rngs: nnx.Rngs, **types: Any) -> None:
        super().__init__(c, rngs, **types)
        if isinstance(self.attn, DeltaNet):  # Its weights have paths of their own.
            self.delta = self.attn
            del self.attn

    def attended(self, x: jax.Array, cos: Any, sin: Any, mixing: Mixing) -> jax.Array:
        mixer = self.delta if hasattr(self, "delta") else self.attn
        return add(x, mixer(self.attn_norm(x), cos, sin, mixing))


class Hybrid(MixtureOfExperts):
    block_type = HybridBlock
