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
from jshard.models.layers.mixers import as_cached, cache_sharding
from jshard.nn.logits import cross_entropy
from jshard.sharding.scope import following
from jshard.step.xla_options import int4_options
from jshard.utils.runtime.dispatch import paced
from jshard.utils.trees import PyTree

TP_PATHS = ("compiler", "manual")
# A loop of known length runs with no word to the host, which hears of its tokens all at once.
TOKENS_A_CALL = 8

Caches = dict[int, nnx.Cache[Any]]  # By layer, what its mixer keeps.


class Texts(NamedTuple):
    """Those that a prefill starts. Several may go on from one prompt, and share its work."""

    prompts: Any  # which one each goes on from
    numbers: Any
    made: Any  # how many of its prompt's tokens are new ones


class Cursor(NamedTuple):
    """Where each row has got to."""

    tokens: jax.Array  # the newest, which no cache holds yet
    log_probs: jax.Array  # theirs, before any temperature or penalty
    positions: jax.Array  # theirs
    made: jax.Array  # how many new tokens each row has
    numbers: jax.Array  # of the rows' texts
    texts: jax.Array | None = None  # `[rows, context]`, if any penalty reads them


State = tuple[Caches, Cursor]


class Programs:
    """They take the model as `weights_for_generation` gives it."""

    def __init__(self, plan: jshard.Plan, tp: str) -> None:
        if tp not in TP_PATHS:
            raise ShardingError(f"tp={tp!r} is not one of {', '.join(TP_PATHS)}.")
        self._plan, self._is_manual = plan, tp == "manual"
        self.forward = self._jit(self._forward)
        self.prefill = self._jit(self._prefill, static_argnums=4)
        self.decode = self._jit(self._decode, donate_argnums=1)
        self.blank = self._jit(self._blank, static_argnums=1)
        self.seat = self._jit(self._seat, donate_argnums=0)
        self.grow = self._jit(self._grow, static_argnums=1)

    def placed(self, state: State, rows: int) -> State:
        """From a state's shapes, those of so many rows as `decode` gets them."""
        caches, cursor = jax.tree.map(lambda x: x.update(shape=(rows, *x.shape[1:])), state)
        with following(self._plan):
            caches = jax.tree.map(lambda x: x.update(sharding=cache_sharding(x.shape)), caches)
        everywhere = self._plan.axes.sharding(PartitionSpec())
        return caches, jax.tree.map(lambda x: x.update(sharding=everywhere), cursor)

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
        started: Texts | None = None,
    ) -> State:
        """Prompts are padded on the right. A new token overwrites padding before it can be seen."""
        config = model.config
        caches: Caches = {config.cache_of(layer): nnx.Cache(None) for layer in range(config.layers)}
        x = model.features(prompts, None, Reading(caches=caches, lengths=lengths))
        is_last = jnp.arange(prompts.shape[1]) == lengths[:, None] - 1
        last = jnp.where(is_last[..., None], x, 0).sum(axis=1, keepdims=True)
        texts, logits, rows = None, self._logits(model, last), jnp.arange(len(prompts))
        if sampling.penalties:
            texts = jnp.pad(prompts, ((0, 0), (0, model.config.context - prompts.shape[1])))
        started = started or Texts(rows, rows, jnp.zeros_like(rows))
        caches, logits, lengths, texts = jax.tree.map(
            lambda x: x[started.prompts], (caches, logits, lengths, texts)
        )
        before = Cursor(lengths, logits, lengths - 1, started.made, started.numbers, texts)
        return self._pinned((self._grow(caches, slots), _advanced(before, logits, sampling)))

    def _decode(
        self, model: Decoder, caches: Caches, cursor: Cursor, sampling: Sampling
    ) -> tuple[Caches, Cursor, tuple[jax.Array, jax.Array]]:
        def next_token(state: State, _: None) -> tuple[State, Any]:
            caches, cursor = state
            # A row that has ended runs on until it is given another text.
            positions = jnp.minimum(cursor.positions, model.config.context - 1)
            reading = Reading(caches=caches, positions=positions[:, None])
            x = model.features(cursor.tokens[:, None], None, reading)
            cursor = _advanced(cursor, self._logits(model, x), sampling)
            return (caches, cursor), (cursor.tokens, cursor.log_probs)

        state, drawn = jax.lax.scan(next_token, (caches, cursor), length=TOKENS_A_CALL)
        return *self._pinned(state), self._everywhere(drawn)

    def _logits(self, model: Decoder, x: jax.Array) -> jax.Array:
        axes = self._plan.axes
        logits = axes.constrain(model.padded_logits(x), PartitionSpec(axes.batch or None))
        return logits[:, 0, : model.config.vocabulary]

    def _blank(self, like: State, rows: int) -> State:
        return self._pinned(jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), like))

    def _seat(self, state: State, new: State, rows: jax.Array) -> State:
        """`new` in these rows. One past the last is for a row of `new` that is only padding."""
        return self._pinned(jax.tree.map(lambda x, y: x.at[rows].set(y, mode="drop"), state, new))

    def _pinned(self, state: State) -> State:
        """In one layout whichever program made it, so that none is compiled again."""
        return jax.tree.map(as_cached, state[0]), self._everywhere(state[1])

    def _grow(self, caches: Caches, slots: int) -> Caches:
        return {i: nnx.Cache(x.get_raw_value().with_slots(slots)) for i, x in caches.items()}

    def _everywhere(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: self._plan.axes.constrain(x, PartitionSpec()), tree)


def _advanced(cursor: Cursor, logits: jax.Array, sampling: Sampling) -> Cursor:
    positions, texts, changed = cursor.positions + 1, cursor.texts, logits
    if sampling.penalties and texts is not None:
        changed = sampling.penalties(logits, texts, positions, cursor.made)
    tokens = sampling.pick(changed, cursor.made, cursor.numbers)
    if texts is not None:
        texts = texts.at[jnp.arange(len(texts)), positions].set(tokens)
    log_probs = -cross_entropy(logits, tokens, logits.shape[1]).each
    return Cursor(tokens, log_probs, positions, cursor.made + 1, cursor.numbers, texts)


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
    return in_compute_dtype(model, plan, is_gathered=True).restacked(scan=False)


def in_compute_dtype(model: Decoder, plan: jshard.Plan, is_gathered: bool = False) -> Decoder:
    leaves, buffers = [], buffer_paths(model)
    for x, placement in zip(plan.flatten(model), plan.placements, strict=True):
        is_cast = plan.compute_dtype is not None and jnp.issubdtype(x.dtype, jnp.floating)
        dtype = plan.compute_dtype if is_cast and placement.path not in buffers else x.dtype
        where = plan.axes.sharding(placement.used) if is_gathered else x.sharding
        if isinstance(x, jax.ShapeDtypeStruct):
            leaves.append(jax.ShapeDtypeStruct(x.shape, dtype, sharding=where))
        else:
            leaves.append(paced(jax.device_put(x if x.dtype == dtype else x.astype(dtype), where)))
    return jax.tree.unflatten(jax.tree.structure(model), leaves)
