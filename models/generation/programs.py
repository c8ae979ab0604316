"""The compiled programs of generation, for one plan and one path of tensor parallelism."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

import jshard
from jshard import ShardingError, manual
from jshard.models.generation.sampling import Sampling
from jshard.models.layers.decoder import Decoder, Reading
from jshard.models.layers.linear import buffer_paths
from jshard.sharding.scope import following
from jshard.step.xla_options import int4_options
from jshard.utils.runtime.dispatch import paced
from jshard.utils.trees import PyTree

TP_PATHS = ("compiler", "manual")
# A loop of known length runs with no word to the host, which hears of its tokens all at once.
TOKENS_A_CALL = 8

Caches = dict[int, nnx.Cache[Any]]  # By layer, what its mixer keeps.


class Cursor(NamedTuple):
    """Where each row has got to."""

    tokens: jax.Array  # the newest, which no cache holds yet
    positions: jax.Array  # theirs
    made: jax.Array  # how many new tokens each row has
    texts: jax.Array | None = None  # `[rows, context]`, if any penalty reads them


class Programs:
    """They take the model as `weights_for_generation` gives it."""

    def __init__(self, plan: jshard.Plan, tp: str) -> None:
        if tp not in TP_PATHS:
            raise ShardingError(f"tp={tp!r} is not one of {', '.join(TP_PATHS)}.")
        self._plan, self._is_manual = plan, tp == "manual"
        self.forward = self._jit(self._forward)
        self.prefill = self._jit(self._prefill, static_argnums=4)
        self.decode = self._jit(self._decode, donate_argnums=1)
        self.grow = self._jit(self._grow, static_argnums=1)

    def _jit(self, function: Callable[..., Any], **options: Any) -> Any:
        @functools.wraps(function)
        def planned(*args: Any) -> Any:
            with following(self._plan):
                return (manual.by_hand(function) if self._is_manual else function)(*args)

        return jax.jit(planned, compiler_options=generation_options(self._plan), **options)

    def _forward(self, model: Decoder, tokens: jax.Array) -> jax.Array:
        return model(tokens)

    def _prefill(
        self,
        model: Decoder,
        prompts: jax.Array,
        lengths: jax.Array,
        sampling: Sampling,
        slots: int,
        made: Any = 0,
    ) -> tuple[Caches, Cursor]:
        """Prompts are padded on the right. A new token overwrites padding before it can be seen."""
        config = model.config
        caches: Caches = {config.cache_of(layer): nnx.Cache(None) for layer in range(config.layers)}
        x = model.features(prompts, None, Reading(caches=caches, lengths=lengths))
        is_last = jnp.arange(prompts.shape[1]) == lengths[:, None] - 1
        last = jnp.where(is_last[..., None], x, 0).sum(axis=1, keepdims=True)
        texts = None
        if sampling.penalties:
            texts = jnp.pad(prompts, ((0, 0), (0, model.config.context - prompts.shape[1])))
        cursor = self._advance(model, last, lengths, made, texts, sampling)
        return self._grow(caches, slots), cursor

    def _decode(
        self, model: Decoder, caches: Caches, cursor: Cursor, sampling: Sampling
    ) -> tuple[Caches, Cursor, jax.Array]:
        def next_token(carry: Any, _: None) -> tuple[Any, jax.Array]:
            caches, (tokens, positions, made, texts) = carry
            reading = Reading(caches=caches, positions=positions[:, None])
            x = model.features(tokens[:, None], None, reading)
            cursor = self._advance(model, x, positions + 1, made, texts, sampling)
            return (caches, cursor), cursor.tokens

        (caches, cursor), tokens = jax.lax.scan(next_token, (caches, cursor), length=TOKENS_A_CALL)
        return caches, self._everywhere(cursor), self._everywhere(tokens)

    def _advance(
        self,
        model: Decoder,
        x: jax.Array,
        positions: jax.Array,
        made: Any,
        texts: jax.Array | None,
        sampling: Sampling,
    ) -> Cursor:
        logits = self._everywhere(model.padded_logits(x))[:, 0, : model.config.vocabulary]
        made = jnp.asarray(made, jnp.int32)
        if sampling.penalties and texts is not None:
            logits = sampling.penalties(logits, texts, positions, made)
        tokens = sampling.pick(logits, made)
        if texts is not None:
            texts = texts.at[jnp.arange(len(texts)), positions].set(tokens)
        return self._everywhere(Cursor(tokens, positions, made + 1, texts))

    def _grow(self, caches: Caches, slots: int) -> Caches:
        return {i: nnx.Cache(x.get_raw_value().with_slots(slots)) for i, x in caches.items()}

    def _everywhere(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: self._plan.axes.constrain(x, PartitionSpec()), tree)


@functools.lru_cache(maxsize=16)
def programs_for(plan: jshard.Plan, tp: str) -> Programs:
    return Programs(plan, tp)


def generation_options(plan: jshard.Plan) -> dict[str, Any]:
    """To merge the matmuls that read one input, XLA would copy their weights for every token."""
    if plan.axes.device.platform != "gpu":
        return {}
    return {"xla_gpu_dot_merger_threshold_mb": 0, **int4_options(plan)}


def weights_for_generation(model: Decoder, plan: jshard.Plan) -> Decoder:
    """Cast, gathered and unstacked once, and not for each token. Arrays so already are not copied.

    Given shapes, it gives shapes.
    """
    leaves, buffers = [], buffer_paths(model)
    for x, placement in zip(plan.flatten(model), plan.placements, strict=True):
        is_cast = plan.compute_dtype is not None and jnp.issubdtype(x.dtype, jnp.floating)
        is_cast &= placement.path not in buffers
        dtype, used = plan.compute_dtype if is_cast else x.dtype, plan.axes.sharding(placement.used)
        if isinstance(x, jax.ShapeDtypeStruct):
            leaves.append(jax.ShapeDtypeStruct(x.shape, dtype, sharding=used))
        else:
            leaves.append(paced(jax.device_put(x if x.dtype == dtype else x.astype(dtype), used)))
    return jax.tree.unflatten(jax.tree.structure(model), leaves).restacked(scan=False)
