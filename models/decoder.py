"""What every family shares: the vocabulary, the stack of layers and the next-token loss."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jshard
from jshard import ops
from jshard.activations import constrain_gradient
from jshard.errors import require_count
from jshard.head import head_loss

# The same on every mesh, so that one seed or checkpoint gives the same arrays everywhere.
VOCABULARY_MULTIPLE = 128
MAX_LAYERS = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    vocabulary: int
    width: int
    layers: int
    heads: int
    mlp_width: int
    context: int
    tied: bool = False
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        for name in ("vocabulary", "width", "layers", "heads", "mlp_width", "context"):
            require_count(name, getattr(self, name))
        if self.layers > MAX_LAYERS:
            raise jshard.ShardingError(f"layers={self.layers} is over the limit of {MAX_LAYERS:,}.")

    def check_length(self, length: int) -> None:
        """Refuse a sequence that the model has no positions for. Rotary ones never run out."""

    @property
    def padded_vocabulary(self) -> int:
        return -(-self.vocabulary // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE


class Decoder(nnx.Module):
    """A family defines `features`; the logits and the loss follow from it."""

    activation_names = ("residual", "hidden", "heads", "mlp", "logits")

    def __init__(
        self, config: Any, block: Callable[[Any, nnx.Rngs], nnx.Module], rngs: nnx.Rngs, scan: bool
    ) -> None:
        self.config = config
        rows, width = config.padded_vocabulary, config.width
        self.embed = nnx.Embed(rows, width, embedding_init=normal(), rngs=rngs)
        self.embed.embedding[...] *= _is_token(config)[:, None]
        self.layers = _layers(lambda key: block(config, nnx.Rngs(key)), config.layers, rngs, scan)
        if not config.tied:
            self.lm_head = dense(width, rows, rngs)
            self.lm_head.kernel[...] *= _is_token(config)

    @property
    def unpadded_shapes(self) -> dict[str, tuple[int, ...]]:
        """What a checkpoint keeps of each padded weight."""
        vocabulary, width = self.config.vocabulary, self.config.width
        head = {} if self.config.tied else {"lm_head/kernel": (width, vocabulary)}
        return {"embed/embedding": (vocabulary, width), **head}

    def features(
        self, tokens: jax.Array, key: jax.Array | None, documents: jax.Array | None = None
    ) -> jax.Array:
        """The last, normalized hidden state: `[batch, seq] -> [batch, seq, width]`."""
        raise NotImplementedError

    def __call__(self, tokens: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        """Logits: `[batch, seq] -> [batch, seq, vocabulary]`. A `key` turns dropout on."""
        return self.padded_logits(tokens, key)[..., : self.config.vocabulary]

    def embed_tokens(self, tokens: jax.Array) -> jax.Array:
        """The start of the residual stream. A token outside the vocabulary gives NaN."""
        x = ops.embed(jnp.asarray(self.embed.embedding[...]), tokens)
        x = jshard.constrain(jshard.constrain(x, "hidden"), "residual")
        is_known = (tokens >= 0) & (tokens < self.config.vocabulary)
        return jnp.where(is_known[..., None], x, jnp.nan)

    def padded_logits(self, tokens: jax.Array, key: jax.Array | None) -> jax.Array:
        x = self.features(_checked(tokens), key)
        if self.config.tied:
            return jshard.constrain(
                jnp.einsum("btd,vd->btv", x, self.embed.embedding[...]), "logits"
            )
        return jshard.constrain(self.lm_head(x), "logits")


def loss(model: Decoder, batch: Mapping[str, Any], key: jax.Array | None = None) -> jshard.Mean:
    """The mean loss of predicting each of `batch["tokens"]` from those before it.

    `batch["mask"]`, of the same shape, weights each token as a target. With `batch["segments"]`,
    each run of equal values is a document that is read alone. A `key` turns dropout on.
    """
    if not isinstance(batch, Mapping) or "tokens" not in batch:
        raise jshard.ShardingError("The batch must be a dict with 'tokens', of shape [batch, seq].")
    tokens = _checked(batch["tokens"])
    mask = jnp.asarray(batch.get("mask", jnp.ones(tokens.shape)), jnp.float32)
    if mask.shape != tokens.shape or tokens.shape[1] < 2:
        raise jshard.ShardingError(
            f"The batch has tokens {tokens.shape} and mask {mask.shape}. A row needs at least two "
            "tokens, and a mask needs the tokens' shape."
        )
    documents = None
    if "segments" in batch:
        documents = _document_starts(jnp.asarray(batch["segments"]), tokens.shape)
        mask = jnp.where(documents == jnp.arange(tokens.shape[1]), 0, mask)
    # The last token predicts nothing. Keep it if that leaves an even length, which shards.
    length = tokens.shape[1] // 2 * 2
    targets, weights = (jnp.pad(x[:, 1:], ((0, 0), (0, 1)))[:, :length] for x in (tokens, mask))
    x = model.features(
        tokens[:, :length], key, None if documents is None else documents[:, :length]
    )
    config = model.config
    head = model.embed.embedding if config.tied else model.lm_head.kernel
    total = head_loss(
        x, head[...], targets, weights, vocabulary=config.vocabulary, is_table=config.tied
    )
    return jshard.Mean(total, weights.sum())


def _document_starts(segments: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """For each token, the position at which its document starts."""
    if segments.shape != shape:
        raise jshard.ShardingError(
            f"The batch has tokens {shape} and segments {segments.shape}. Give each token one."
        )
    is_start = segments != jnp.roll(segments, 1, axis=1)
    return jax.lax.cummax(jnp.where(is_start, jnp.arange(shape[1]), 0), axis=1)


def normalize(norm: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """A norm works on the residual stream's layout, and the matmuls after it on their own."""
    return jshard.constrain(jshard.constrain(norm(x), "residual"), "hidden")


def add(x: jax.Array, update: jax.Array) -> jax.Array:
    # The backward pass gathers the update's cotangent once, for both of the matmuls that read it.
    update = jshard.constrain(constrain_gradient(update.astype(x.dtype), "hidden"), "residual")
    return jshard.constrain(x + update, "residual")


@functools.cache  # A module's attributes are compared whenever two trees are.
def normal(scale: float = 1.0) -> Callable[..., jax.Array]:
    return nnx.initializers.normal(0.02 * scale)


class Dense(nnx.LinearGeneral):
    def __call__(self, x: jax.Array, out_sharding: None = None) -> jax.Array:
        dtype = jnp.result_type(x, self.kernel[...])
        y = jnp.tensordot(x.astype(dtype), self.kernel[...].astype(dtype), len(self.in_features))
        if self.bias is None:
            return y
        # cuBLAS adds a bias inside its kernel only if that is a vector.
        flat = y.reshape(*y.shape[: -self.bias.ndim], -1)
        return (flat + self.bias[...].reshape(-1)).reshape(y.shape)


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


def _is_token(config: Config) -> jax.Array:
    return jnp.arange(config.padded_vocabulary) < config.vocabulary


def _layers(
    build: Callable[[jax.Array], nnx.Module], count: int, rngs: nnx.Rngs, scan: bool
) -> Any:
    """The same weights either way: a list of layers, or one whose arrays are stacks."""
    keys = jax.random.split(rngs.params(), count)
    if not scan:
        build = jax.jit(build)
        return nnx.List([build(key) for key in keys])
    stack = jax.vmap(build)(keys)
    for variable in jax.tree.leaves(stack, lambda node: isinstance(node, nnx.Variable)):
        variable.set_metadata(stacked=True)
    return stack


def _checked(tokens: Any) -> jax.Array:
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise jshard.ShardingError(
            f"Tokens must be integers of shape [batch, seq], not {tokens.dtype} {tokens.shape}."
        )
    return tokens.astype(jnp.int32)
