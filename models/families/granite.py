"""Granite: Llama with constant multipliers on its embedding, updates, scores and logits."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from jshard.models.families.llama import LlamaConfig, llama_like
from jshard.models.families.llama.checkpoint import read_biases, write_biases
from jshard.models.families.llama.model import Block, Llama
from jshard.models.family import Settings
from jshard.models.layers.mixers import Mixing
from jshard.models.layers.projections import add
from jshard.models.layers.sequence_chunks import by_token
from jshard.utils.errors import require_positive

_RENAMED = {
    "embedding_scale": "embedding_multiplier",
    "update_scale": "residual_multiplier",
    "attention_scale": "attention_multiplier",
    "logit_divisor": "logits_scaling",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraniteConfig(LlamaConfig):
    embedding_scale: float = 1.0
    update_scale: float = 1.0  # of each addition to the residual stream
    logit_divisor: float = 1.0


@by_token
class GraniteBlock(Block):
    def __init__(self, c: GraniteConfig, rngs: nnx.Rngs) -> None:
        super().__init__(c, rngs)
        self.scale = c.update_scale

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array, mixing: Mixing) -> jax.Array:
        x = add(x, self.scale * self.attn(self.attn_norm(x), cos, sin, mixing))
        return add(x, self.scale * self.mlp(self.mlp_norm(x)))


class Granite(Llama):
    block_type = GraniteBlock

    def start(self, tokens: jax.Array) -> jax.Array:
        return super().start(tokens) * self.config.embedding_scale

    def finish(self, x: jax.Array) -> jax.Array:
        return super().finish(x) / self.config.logit_divisor


def _read(settings: Settings) -> dict[str, Any]:
    scales = {ours: require_positive(x, settings.get(x, 1.0)) for ours, x in _RENAMED.items()}
    return scales | read_biases(settings, mlp=True)


GRANITE = llama_like(
    "granite",
    "GraniteForCausalLM",
    config=GraniteConfig,
    model=Granite,
    read=_read,
    write=lambda c: {x: getattr(c, ours) for ours, x in _RENAMED.items()} | write_biases(c),
)
