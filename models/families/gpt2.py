"""GPT-2: learned positions, LayerNorm, multi-head attention and a GELU MLP."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

import jshard
from jshard.models.families.layout import ACTIVATION_RULES, check_model_axis, vocabulary_rules
from jshard.models.family import Family, Settings, Tensor, require
from jshard.models.layers.config import Config
from jshard.models.layers.decoder import Decoder, Reading
from jshard.models.layers.linear import dense, drop, normal, weight_of
from jshard.models.layers.mixers import Mixing
from jshard.models.layers.projections import add, narrow, widen
from jshard.models.layers.sequence_chunks import by_token
from jshard.models.policy import Policy
from jshard.nn.embedding import embed

Carry = tuple[jax.Array, jax.Array | None]  # the residual stream, and dropout's key

# Ours, then transformers' own name and the other that it accepts.
_RENAMED = {
    "width": ("n_embd", "hidden_size"),
    "layers": ("n_layer", "num_hidden_layers"),
    "heads": ("n_head", "num_attention_heads"),
    "context": ("n_positions", "max_position_embeddings"),
}
_DEFAULTS = {"n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024, "vocab_size": 50_257}
_DROPOUTS = ("embd_pdrop", "resid_pdrop", "attn_pdrop")
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT2Config(Config):
    model_type: str = "gpt2"
    tied: bool = True
    exact_gelu: bool = False
    dropout: float = 0.0  # of the embeddings, and of each addition to the residual stream
    embedding_dropout: float | None = None  # if theirs is another

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise jshard.ShardingError(f"heads={self.heads} must divide width={self.width}.")

    def check_length(self, length: int) -> None:
        if length > self.context:
            raise jshard.ShardingError(
                f"A sequence of {length} tokens is longer than this model's {self.context} "
                f"positions. Use at most {self.context}."
            )

    @property
    def embedding_rate(self) -> float:
        return self.dropout if self.embedding_dropout is None else self.embedding_dropout

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


@by_token
class LayerNorm(nnx.Module):
    def __init__(self, c: GPT2Config, rngs: nnx.Rngs) -> None:
        self.epsilon = c.norm_eps
        self.scale = nnx.Param(nnx.initializers.ones(rngs.params(), (c.width,), jnp.float32))
        self.bias = nnx.Param(nnx.initializers.zeros(rngs.params(), (c.width,), jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        dtype = jnp.result_type(x, self.scale[...])
        wide = x.astype(jnp.promote_types(dtype, jnp.float32))
        mean = wide.mean(-1, keepdims=True)
        if x.dtype.itemsize < 4:  # One pass over x, whose own rounding exceeds the cancellation.
            variance = jnp.maximum(0, jnp.square(wide).mean(-1, keepdims=True) - jnp.square(mean))
        else:
            variance = jnp.square(wide - mean).mean(-1, keepdims=True)
        normalized = (wide - mean) * jax.lax.rsqrt(variance + self.epsilon)
        return (normalized * self.scale[...] + self.bias[...]).astype(dtype)


@by_token
class Attention(nnx.Module):
    def __init__(self, c: GPT2Config, rngs: nnx.Rngs) -> None:
        heads = (c.heads, c.head_dim)
        self.q = dense(c.width, heads, rngs, bias=True)
        self.k = dense(c.width, heads, rngs, bias=True)
        self.v = dense(c.width, heads, rngs, bias=True)
        self.o = dense(heads, c.width, rngs, bias=True, scale=(2 * c.layers) ** -0.5)

    def __call__(self, x: jax.Array, mixing: Mixing) -> jax.Array:
        return narrow(mixing(*widen(x, self.q, self.k, self.v)), self.o)


@by_token
class MLP(nnx.Module):
    def __init__(self, c: GPT2Config, rngs: nnx.Rngs) -> None:
        self.exact_gelu = c.exact_gelu
        self.up = dense(c.width, c.mlp_width, rngs, bias=True)
        self.down = dense(c.mlp_width, c.width, rngs, bias=True, scale=(2 * c.layers) ** -0.5)

    def __call__(self, x: jax.Array) -> jax.Array:
        # Left alone, XLA would keep the tanh too, though it is cheaper to compute than to read.
        x = jax.checkpoint(lambda x: jax.nn.gelu(x, not self.exact_gelu))(*widen(x, self.up))
        return narrow(jshard.constrain(x, "mlp"), self.down)


@by_token
class Block(nnx.Module):
    def __init__(self, c: GPT2Config, rngs: nnx.Rngs) -> None:
        self.dropout = c.dropout
        self.attn_norm = LayerNorm(c, rngs)
        self.attn = Attention(c, rngs)
        self.mlp_norm = LayerNorm(c, rngs)
        self.mlp = MLP(c, rngs)

    def __call__(self, x: jax.Array, key: jax.Array | None, mixing: Mixing) -> Carry:
        update, key = drop(self.attn(self.attn_norm(x), mixing), key, self.dropout)
        x = add(x, update)
        update, key = drop(self.mlp(self.mlp_norm(x)), key, self.dropout)
        return add(x, update), key


class GPT2Model(Decoder):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs, *, scan: bool = False) -> None:
        super().__init__(config, Block, rngs, scan)
        self.positions = nnx.Embed(config.context, config.width, embedding_init=normal(), rngs=rngs)
        self.norm = LayerNorm(config, rngs)

    def features(self, tokens: jax.Array, key: jax.Array | None, reading: Reading) -> jax.Array:
        if reading.branches is None:
            self.config.check_length(tokens.shape[1])
        starts = jnp.zeros_like(tokens)
        if reading.documents is not None and reading.positions is None:
            starts = jnp.maximum(reading.documents, 0)
        # A lookup, not a slice: for a sum over rows, XLA would transpose the whole residual stream.
        table = weight_of(self.positions)
        x = self.embed_tokens(tokens) + embed(table, reading.positions_of(tokens) - starts)
        if reading.positions is not None and not reading.caches:
            is_known = (reading.positions >= 0) & (reading.positions < self.config.context)
            x = jnp.where(is_known[..., None], x, jnp.nan)
        x, key = drop(jshard.constrain(x, "residual"), key, self.config.embedding_rate)
        carry = x, key if self.config.dropout else None
        x, _ = self.run_blocks(lambda block, x, mixing: block(*x, mixing), carry, reading, ())
        return jshard.constrain(self.norm(x), "residual")


def read_config(settings: Settings) -> GPT2Config:
    settings = {**_DEFAULTS, **settings}
    gelu = require(settings, "activation_function", *_TANH_GELUS, "gelu")
    require(settings, "scale_attn_weights", True)
    require(settings, "scale_attn_by_inverse_layer_idx", False)
    require(settings, "per_layer_config", None, {})
    require(settings, "add_cross_attention", False)
    sizes = {
        x: settings[alias if alias in settings else own] for x, (own, alias) in _RENAMED.items()
    }
    embedding, residual, attention = (float(settings.get(name, 0.1)) for name in _DROPOUTS)
    return GPT2Config(
        **sizes,
        vocabulary=settings["vocab_size"],
        mlp_width=settings.get("n_inner") or 4 * sizes["width"],
        tied=bool(require(settings, "tie_word_embeddings", True, False, None)),
        norm_eps=float(settings.get("layer_norm_epsilon", 1e-5)),
        exact_gelu=gelu == "gelu",
        dropout=residual,
        embedding_dropout=None if embedding == residual else embedding,
        attention_dropout=attention,
    )


def write_config(c: GPT2Config) -> dict[str, Any]:
    return {
        **{own: getattr(c, ours) for ours, (own, _) in _RENAMED.items()},
        "vocab_size": c.vocabulary,
        "n_inner": c.mlp_width,
        "tie_word_embeddings": c.tied,
        "layer_norm_epsilon": c.norm_eps,
        "activation_function": "gelu" if c.exact_gelu else "gelu_new",
        **dict(zip(_DROPOUTS, (c.embedding_rate, c.dropout, c.attention_dropout), strict=True)),
    }


def tensors(c: GPT2Config) -> dict[str, Tensor]:
    layer = "transformer.h.{}"

    def norm(path: str, name: str) -> dict[str, Tensor]:
        return {
            f"{path}/scale": Tensor(f"{name}.weight", (c.width,)),
            f"{path}/bias": Tensor(f"{name}.bias", (c.width,)),
        }

    def linear(
        path: str, name: str, inputs: int, outputs: int, part: int = 0, parts: int = 1
    ) -> dict[str, Tensor]:
        def take(fused: np.ndarray) -> np.ndarray:
            return np.split(fused, parts, axis=-1)[part]

        return {
            f"layers/*/{path}/kernel": Tensor(
                f"{layer}.{name}.weight", (inputs, outputs * parts), take
            ),
            f"layers/*/{path}/bias": Tensor(f"{layer}.{name}.bias", (outputs * parts,), take),
        }

    return {
        "embed/embedding": Tensor("transformer.wte.weight", (c.vocabulary, c.width)),
        "positions/embedding": Tensor("transformer.wpe.weight", (c.context, c.width)),
        **norm("layers/*/attn_norm", f"{layer}.ln_1"),
        **linear("attn/q", "attn.c_attn", c.width, c.width, part=0, parts=3),
        **linear("attn/k", "attn.c_attn", c.width, c.width, part=1, parts=3),
        **linear("attn/v", "attn.c_attn", c.width, c.width, part=2, parts=3),
        **linear("attn/o", "attn.c_proj", c.width, c.width),
        **norm("layers/*/mlp_norm", f"{layer}.ln_2"),
        **linear("mlp/up", "mlp.c_fc", c.width, c.mlp_width),
        **linear("mlp/down", "mlp.c_proj", c.mlp_width, c.width),
        **norm("norm", "transformer.ln_f"),
        "lm_head/kernel": Tensor("lm_head.weight", (c.vocabulary, c.width), np.transpose),
    }


def rules(config: GPT2Config) -> dict[str, P]:
    return {
        **vocabulary_rules(config),
        "positions/embedding": P(),
        "layers/*/attn/o/kernel": P("model", None, None),  # heads, head_dim, width
        "layers/*/attn/o/bias": P(),
        "layers/*/attn/*/kernel": P(None, "model", None),  # q, k and v: width, heads, head_dim
        "layers/*/attn/*/bias": P("model", None),
        "layers/*/mlp/up/kernel": P(None, "model"),
        "layers/*/mlp/up/bias": P("model"),
        "layers/*/mlp/down/kernel": P("model", None),
        "layers/*/mlp/down/bias": P(),
        "**/*norm/*": P(),
        **ACTIVATION_RULES,
    }


def _size(width: int, layers: int, heads: int, vocabulary: int = 50_257) -> GPT2Config:
    return GPT2Config(
        vocabulary=vocabulary,
        width=width,
        layers=layers,
        heads=heads,
        mlp_width=4 * width,
        context=1024,
    )


_FAMILY = Family(
    model=GPT2Model,
    config=GPT2Config,
    architecture="GPT2LMHeadModel",
    presets={
        "gpt2-tiny": _size(128, 2, 8, vocabulary=256),
        "gpt2": _size(768, 12, 12),
        "gpt2-medium": _size(1024, 24, 16),
        "gpt2-large": _size(1280, 36, 20),
        "gpt2-xl": _size(1600, 48, 25),
    },
    read_config=read_config,
    write_config=write_config,
    tensors=tensors,
    prefix="transformer.",
    ignored=(".attn.bias", ".attn.masked_bias"),
)
GPT2 = Policy(model_type="gpt2", rules=rules, checks=(check_model_axis,), family=_FAMILY)
