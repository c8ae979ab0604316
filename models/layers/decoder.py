"""What every family shares: the vocabulary, the stack of layers and the next-token loss."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

import jshard
from jshard.models.layers.any_mesh import under_any_mesh
from jshard.models.layers.batch import Rows, as_tokens, read_batch
from jshard.models.layers.description import describe_model
from jshard.models.layers.linear import dense, is_open, normal, weight_of
from jshard.models.layers.mixers import Mixer, Mixing, SoftmaxAttention
from jshard.models.layers.projections import (
    look_up,
    project_to_logits,
    widen,
)
from jshard.models.layers.sequence_chunks import gains_from_chunks, join, run_chunks, split
from jshard.nn.head import head_loss
from jshard.nn.logits import cross_entropy
from jshard.utils.errors import require_count
from jshard.utils.runtime.dispatch import paced
from jshard.utils.trees import is_variable

# The same on every mesh, so that one seed or checkpoint gives the same arrays everywhere.
VOCABULARY_MULTIPLE = 128
MAX_LAYERS = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    model_type: str  # which finds its policy
    vocabulary: int
    width: int
    layers: int
    heads: int
    mlp_width: int
    context: int
    tied: bool = False
    norm_eps: float = 1e-5
    attention_dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in ("vocabulary", "width", "layers", "heads", "mlp_width", "context"):
            require_count(name, getattr(self, name))
        for name, rate in self.dropouts.items():
            if not 0 <= rate < 1:
                raise jshard.ShardingError(f"{name}={rate} must be at least 0 and below 1.")
        if self.layers > MAX_LAYERS:
            raise jshard.ShardingError(f"layers={self.layers} is over the limit of {MAX_LAYERS:,}.")

    @property
    def dropouts(self) -> dict[str, float]:
        """The rates that are not zero, by field. They apply only where the model is given a key."""
        return {name: x for name, x in vars(self).items() if name.endswith("dropout") and x}

    @property
    def drops_in_layers(self) -> bool:
        """Whether each layer needs a random key of its own."""
        return bool(self.attention_dropout)

    def mixer_of(self, layer: int) -> Mixer:
        return SoftmaxAttention(dropout=self.attention_dropout)

    def check_length(self, length: int) -> None:
        """Refuse a sequence that the model has no positions for. Rotary ones never run out."""

    def extended_to(self, context: int) -> "Config":
        raise jshard.ShardingError(
            f"A {self.model_type} model has no rotary positions, so its context cannot be extended."
        )

    @property
    def reads_every_token(self) -> bool:
        """Whether a row's last token, which predicts nothing, still changes the loss."""
        return False

    def share_used(self, path: str) -> float:
        """How much of that weight each token uses."""
        return 1

    def stages_of_generation(self, length: int, count: int) -> list[tuple["Config", int]]:
        """Which config makes how many of `count` new tokens. Each reads the whole text anew."""
        return [(self, count)]

    @property
    def padded_vocabulary(self) -> int:
        return -(-self.vocabulary // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE


@dataclasses.dataclass(frozen=True)
class Origin:
    """The checkpoint that a model was loaded from. Models of any origin are the same pytree."""

    source: str | None = dataclasses.field(default=None, compare=False)
    # By a tensor's full name: how its file spelt that, and its dtype there.
    tensors: Mapping[str, tuple[str, Any]] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )
    seed: int = dataclasses.field(default=0, compare=False)  # of its random weights
    # If it came from a run: that one's tokenizer, and the tokens that it put after a text.
    tokenizer: Any = dataclasses.field(default=None, compare=False, repr=False)
    ends: tuple[int, ...] = dataclasses.field(default=(), compare=False)


class Reading(NamedTuple):
    """How a batch of tokens is read. By default each row is one text, from its start."""

    # For each token, the position at which its own document starts, or -1 for padding.
    documents: jax.Array | None = None
    caches: list[nnx.Cache[Any]] | None = None  # each layer's, which holds None before a prompt
    positions: jax.Array | None = None  # of each token, if they are not its column
    key: jax.Array | None = None  # for dropout in the layers

    def positions_of(self, tokens: jax.Array) -> jax.Array:
        return jnp.arange(tokens.shape[1]) if self.positions is None else self.positions


class Decoder(nnx.Module):
    """A family defines `features`; the logits and the loss follow from it."""

    activation_names = ("residual", "hidden", "heads", "mlp", "logits")

    def __init__(
        self, config: Any, block: Callable[[Any, nnx.Rngs], nnx.Module], rngs: nnx.Rngs, scan: bool
    ) -> None:
        self.config, self.origin = config, Origin()
        self.deterministic = False  # NNX's `eval` sets it, and dropout is then off.
        rows, width = config.padded_vocabulary, config.width
        self.embed = nnx.Embed(rows, width, embedding_init=normal(), rngs=rngs)
        self.embed.embedding[...] *= _is_token(config)[:, None]
        self.layers = _layers(lambda key: block(config, nnx.Rngs(key)), config.layers, rngs, scan)
        if not config.tied:
            self.lm_head = dense(width, rows, rngs)
            self.lm_head.kernel[...] *= _is_token(config)

    @property
    def attention_heads(self) -> tuple[int, int, int]:
        """Heads, KV heads and head_dim, from which a plan can tell how attention will be split."""
        c = self.config
        return c.heads, getattr(c, "kv_heads", c.heads), getattr(c, "head_dim", c.width // c.heads)

    @property
    def unpadded_shapes(self) -> dict[str, tuple[int, ...]]:
        """What a checkpoint keeps of each padded weight."""
        vocabulary, width = self.config.vocabulary, self.config.width
        head = {} if self.config.tied else {"lm_head/kernel": (width, vocabulary)}
        return {"embed/embedding": (vocabulary, width), **head}

    def restacked(self, scan: bool) -> "Decoder":
        """The same weights, with the layers as one stack or as a list."""
        copy = jax.tree.map(lambda x: x, self)
        if scan and isinstance(copy.layers, nnx.List):
            if not self._can_stack():
                raise jshard.ShardingError("The layers' weights differ, so they cannot be scanned.")
            copy.layers = _marked(
                jax.tree.map(lambda *xs: paced(jnp.stack(xs)), *copy.layers), True
            )
        elif not scan and not isinstance(copy.layers, nnx.List):
            stacks, structure = jax.tree.flatten(_marked(copy.layers, False))
            layers = zip(*(paced(jnp.unstack(x)) for x in stacks), strict=True)
            copy.layers = nnx.List([jax.tree.unflatten(structure, layer) for layer in layers])
        return copy

    def _can_stack(self) -> bool:
        shapes = {tuple(map(jnp.shape, jax.tree.leaves(layer))) for layer in self.layers}
        return len(shapes) == len(set(map(jax.tree.structure, self.layers))) == 1

    def scanned_shapes(self) -> "Decoder | None":
        """For the solver, which traces a stack much sooner than a list."""
        return jax.eval_shape(lambda x: x.restacked(True), self) if self._can_stack() else None

    def describe_for_run(self) -> dict[str, Any]:
        """For the trainer's record: enough to build it again."""
        return describe_model(self)

    def features(self, tokens: jax.Array, key: jax.Array | None, reading: Reading) -> jax.Array:
        """The last, normalized hidden state: `[batch, seq] -> [batch, seq, width]`."""
        raise NotImplementedError

    def __call__(self, tokens: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        """Logits: `[batch, seq] -> [batch, seq, vocabulary]`. A `key` turns dropout on."""

        def logits(model: Decoder, tokens: jax.Array, key: jax.Array | None) -> jax.Array:
            x = model.features(as_tokens(tokens), *model.with_key(key, Reading()))
            return model.padded_logits(x)[..., : model.config.vocabulary]

        return under_any_mesh(logits, self, tokens, key)

    def hidden_states(self, tokens: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        """What the head reads, for a head of your own: `[batch, seq] -> [batch, seq, width]`."""

        def hidden(model: Decoder, tokens: jax.Array, key: jax.Array | None) -> jax.Array:
            return model.features(as_tokens(tokens), *model.with_key(key, Reading()))

        return under_any_mesh(hidden, self, tokens, key)

    def with_key(self, key: jax.Array | None, reading: Reading) -> tuple[jax.Array | None, Reading]:
        """The last two arguments of `features`."""
        if key is None or self.deterministic:
            return None, reading
        if not self.config.drops_in_layers:
            return key, reading
        key, for_layers = jax.random.split(key)
        return key, reading._replace(key=for_layers)

    def embed_tokens(self, tokens: jax.Array) -> jax.Array:
        """The start of the residual stream. A token outside the vocabulary gives NaN."""
        x = look_up(weight_of(self.embed), tokens)
        is_known = (tokens >= 0) & (tokens < self.config.vocabulary)
        return jnp.where(is_known[..., None], x, jnp.nan)

    def run_blocks(
        self,
        block: Callable[..., Any],
        x: Any,
        reading: Reading,
        by_position: Sequence[jax.Array] | None = None,
    ) -> Any:
        """`x = block(layer, x, mixing, *by_position)` for each layer.

        A random key in `x` couples its rows. Giving `by_position`, arrays `[..., seq, _, _]`,
        promises that `block` treats each token alone, but for one call of `mixing`.
        """
        tables = by_position or ()
        mixers = list(map(self.config.mixer_of, range(self.config.layers)))
        run_layers = functools.partial(jshard.run_layers, trace_once=True, kinds=mixers)
        if reading.caches:

            def cached(pair: Any, x: Any, mixer: Mixer) -> Any:
                run = functools.partial(_mix_with_cache, mixer, pair[1], reading.positions)
                return block(pair[0], x, Mixing(mixer, run), *tables)

            pairs = list(zip(self.layers, reading.caches, strict=True))
            return run_layers(cached, pairs, x, remat="none")

        [first, *others], structure = jax.tree.flatten(x)
        is_by_token = by_position is not None and not others and reading.key is None
        if is_by_token and gains_from_chunks(self.layers, first):
            cut = [split(table, -3) for table in tables]

            def by_chunks(layer: Any, chunks: Any, mixer: Mixer) -> Any:
                def call(i: int, run: Callable[..., jax.Array]) -> Any:
                    return block(layer, chunks[i], Mixing(mixer, run), *(x[i] for x in cut))

                calls = [functools.partial(call, i) for i in range(len(chunks))]
                mix = functools.partial(mixer, documents=reading.documents, key=None)
                return run_chunks(calls, mix)

            chunks = [jax.tree.unflatten(structure, [chunk]) for chunk in split(first)]
            chunks = run_layers(by_chunks, self.layers, chunks)
            return jax.tree.unflatten(structure, [join(jax.tree.leaves(chunks))])

        def whole(layer: Any, carry: Any, mixer: Mixer) -> Any:
            x, documents, key = carry
            key, own = (None, None) if key is None else jax.random.split(key)
            run = functools.partial(mixer, documents=documents, key=own)
            return block(layer, x, Mixing(mixer, run, own), *tables), documents, key

        carry = x, reading.documents, reading.key
        # What is derived from given positions has all of the rows.
        is_apart = all(y.ndim > 1 for y in jax.tree.leaves(carry)) and reading.positions is None
        halves = is_apart and self.gains_from_half_batches()
        return run_layers(whole, self.layers, carry, independent_rows=halves)[0]

    def gains_from_half_batches(self) -> bool:
        return True

    def padded_logits(self, x: jax.Array) -> jax.Array:
        if self.config.tied:
            return project_to_logits(x, weight_of(self.embed).T)
        return jshard.constrain(widen(x, self.lm_head)[0], "logits")

    def mean_loss(self, rows: Rows, key: jax.Array | None, options: Mapping[str, Any]) -> Any:
        for name in options:
            raise jshard.ShardingError(f"{name} is for a mixture of experts, and this is none.")
        reading = Reading(rows.documents, positions=rows.positions)
        x = self.features(rows.tokens, *self.with_key(key, reading))
        return jshard.Mean(self.total_loss(x, rows.targets, rows.weights), rows.weights.sum())

    def total_loss(self, x: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        vocabulary, is_tied = self.config.vocabulary, self.config.tied
        if not is_tied and not is_open(self.lm_head):
            return (cross_entropy(self.padded_logits(x), targets, vocabulary)[0] * weights).sum()
        head = weight_of(self.embed if is_tied else self.lm_head)
        return head_loss(x, head, targets, weights, vocabulary=vocabulary, is_table=is_tied)


def loss(
    model: Decoder,
    batch: Mapping[str, Any],
    key: jax.Array | None = None,
    *,
    balancing: ArrayLike | None = None,
    z_loss: ArrayLike | None = None,
    headroom: float | None = None,
) -> jshard.Mean:
    """The mean loss of predicting each of `batch["tokens"]` from those before it.

    `batch["mask"]`, of the same shape, weights each token as a target. With `batch["segments"]`,
    each run of equal values is a document that is read alone. `input_ids`, `labels`,
    `attention_mask` and `position_ids` mean what they do in transformers. A `key` turns dropout on.

    A mixture of experts adds its router's losses times `balancing` (by default, the config's) and
    `z_loss` (by default, 0), and reports them. `headroom` is that of `jshard.nn.experts`.
    """
    given = {"balancing": balancing, "z_loss": z_loss, "headroom": headroom}
    options = {name: x for name, x in given.items() if x is not None}

    def mean(model: Decoder, batch: Mapping[str, Any], key: jax.Array | None) -> jshard.Mean:
        rows = read_batch(batch, every_token=model.config.reads_every_token)
        return model.mean_loss(rows, key, options)

    return under_any_mesh(mean, model, batch, key)


def _mix_with_cache(
    mixer: Mixer, cache: nnx.Cache[Any], positions: Any, *arrays: jax.Array
) -> jax.Array:
    if (held := cache.get_raw_value()) is None:
        mixed, held = mixer.prefill(*arrays)
    else:
        mixed, held = mixer.step(held, *arrays, positions=positions)
    cache.set_raw_value(held)
    return mixed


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
    return _marked(jax.vmap(build)(keys), True)


def _marked(layers: Any, is_stack: bool) -> Any:
    for variable in jax.tree.leaves(layers, is_variable):
        if is_stack:
            variable.set_metadata(stacked=True)
        else:
            variable.del_metadata("stacked")
    return layers
