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
from jshard.models.layers import stacks
from jshard.models.layers.any_mesh import under_any_mesh
from jshard.models.layers.batch import Rows, as_tokens, read_batch
from jshard.models.layers.branches import Branches
from jshard.models.layers.config import Config
from jshard.models.layers.description import describe_model
from jshard.models.layers.linear import (
    Dense,
    base_weight,
    dense,
    has_dropout,
    is_open,
    is_quantized,
    lora_of,
    normal,
    weight_of,
    with_dropout,
)
from jshard.models.layers.mixers import Mixer, Mixing
from jshard.models.layers.projections import (
    look_up,
    project_to_logits,
    widen,
)
from jshard.models.layers.sequence_chunks import gains_from_chunks, join, run_chunks, split
from jshard.nn.head import head_loss, read_z_loss
from jshard.nn.head_chunks import Chunk, HeadLoss
from jshard.nn.logits import capped, cross_entropy
from jshard.sharding.scope import current_scope
from jshard.step.losses import MeanWithMetrics


@dataclasses.dataclass(frozen=True)
class Origin:
    """The checkpoint that a model was loaded from. Models of any origin are the same pytree."""

    source: str | None = dataclasses.field(default=None, compare=False)
    # By a tensor's full name: how its file spelt that, and its dtype there.
    tensors: Mapping[str, tuple[str, Any]] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )
    seed: int = dataclasses.field(default=0, compare=False)  # of its random weights
    is_from_scratch: bool = dataclasses.field(default=False, compare=False)  # It gave no weights.
    # If it came from a run: that one's tokenizer, and the tokens that it put after a text.
    tokenizer: Any = dataclasses.field(default=None, compare=False, repr=False)
    ends: tuple[int, ...] = dataclasses.field(default=(), compare=False)


class Reading(NamedTuple):
    """How a batch of tokens is read. By default each row is one text, from its start."""

    # For each token, the position at which its own document starts, or -1 for padding.
    documents: jax.Array | None = None
    caches: dict[int, nnx.Cache[Any]] | None = None  # by layer; each holds None before a prompt
    positions: jax.Array | None = None  # of each token, if they are not its column
    key: jax.Array | None = None  # for dropout in the layers
    lengths: jax.Array | None = None  # of the prompts, while they fill the caches
    branches: Branches | None = None  # if a row has several texts that share their start

    def mixing(self, mixer: Mixer, **options: Any) -> Callable[..., jax.Array]:
        run = functools.partial(self.branches.mix, mixer) if self.branches else mixer
        return functools.partial(run, **options)

    def positions_of(self, tokens: jax.Array) -> jax.Array:
        return jnp.arange(tokens.shape[1]) if self.positions is None else self.positions


class Decoder(nnx.Module):
    """A family defines `features`; the logits and the loss follow from it."""

    activation_names = ("residual", "hidden", "heads", "mlp", "logits")

    def __init__(
        self, config: Any, block: Callable[..., nnx.Module], rngs: nnx.Rngs, scan: bool
    ) -> None:
        self.config, self.origin = config, Origin()
        self.deterministic = False  # NNX's `eval` sets it, and dropout is then off.
        rows, width = config.padded_vocabulary, config.width
        self.embed = nnx.Embed(rows, width, embedding_init=normal(), rngs=rngs)
        self.embed.embedding[...] *= _is_token(config)[:, None]
        self.layers = stacks.make_layers(block, config, rngs.params(), scan)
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
        if scan == isinstance(copy.layers, nnx.List):
            copy.layers = (stacks.stacked if scan else stacks.unstacked)(self.config, copy.layers)
        return copy

    def scanned_shapes(self) -> "Decoder | None":
        """For the solver, which traces a stack much sooner than a list."""
        if not stacks.can_stack(list(self.layers)):
            return None
        return jax.eval_shape(lambda x: x.restacked(True), self)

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
            return model.padded_logits(x, key)[..., : model.config.vocabulary]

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
        if not (self.config.drops_in_layers or has_dropout(self.layers)):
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
        has_aux: bool = False,
    ) -> Any:
        """`x = block(layer, x, mixing, *by_position)` for each layer, as `run_layers` has it.

        A random key in `x` couples its rows. Giving `by_position`, arrays `[..., seq, _, _]`,
        promises that `block` treats each token alone, but for one call of `mixing`.
        """
        tables = by_position or ()
        mixers = list(map(self.config.mixer_of, range(self.config.layers)))
        options: Any = {"trace_once": True, "kinds": mixers, "has_aux": has_aux}
        if caches := reading.caches:

            def cached(pair: Any, x: Any, mixer: Mixer) -> Any:
                run = functools.partial(_mix_with_cache, mixer, pair[1], reading)
                return block(pair[0], x, Mixing(mixer, run), *tables)

            pairs = [(x, caches[self.config.cache_of(i)]) for i, x in enumerate(self.layers)]
            return jshard.run_layers(cached, pairs, x, remat="none", **options)

        scope = current_scope()
        is_unrolled = isinstance(self.layers, nnx.List)
        remat = (scope and scope.remat) or ("none" if is_unrolled else None)
        if remat == "none" and is_quantized(self.layers):
            options["remat"] = "minimal"  # Or each widened weight is kept for the backward pass.
        options["order"] = stacks.order_of(self.config, self.layers)
        [first, *others], structure = jax.tree.flatten(x)
        is_by_token = by_position is not None and not (others or has_aux) and reading.key is None
        if is_by_token and gains_from_chunks(self.layers, first):
            cut = [split(table, -3) for table in tables]

            def by_chunks(layer: Any, chunks: Any, mixer: Mixer) -> Any:
                def call(i: int, run: Callable[..., jax.Array]) -> Any:
                    return block(layer, chunks[i], Mixing(mixer, run), *(x[i] for x in cut))

                calls = [functools.partial(call, i) for i in range(len(chunks))]
                mix = reading.mixing(mixer, documents=reading.documents, key=None)
                return run_chunks(calls, mix)

            chunks = [jax.tree.unflatten(structure, [chunk]) for chunk in split(first)]
            chunks = jshard.run_layers(by_chunks, self.layers, chunks, **options)
            return jax.tree.unflatten(structure, [join(jax.tree.leaves(chunks))])

        def whole(layer: Any, carry: Any, mixer: Mixer) -> Any:
            x, documents, key = carry
            key, own = (None, None) if key is None else jax.random.split(key)
            run = reading.mixing(mixer, documents=documents, key=own)
            found = block(with_dropout(layer, own), x, Mixing(mixer, run, own), *tables)
            x, aux = found if has_aux else (found, None)
            return (x, documents, key), aux

        carry = x, reading.documents, reading.key
        # What is derived from given positions has all of the rows.
        is_apart = all(y.ndim > 1 for y in jax.tree.leaves(carry)) and reading.positions is None
        halves = is_apart and self.gains_from_half_batches()
        options |= {"independent_rows": halves, "has_aux": True}
        (x, _, _), aux = jshard.run_layers(whole, self.layers, carry, **options)
        return (x, aux) if has_aux else x

    def gains_from_half_batches(self) -> bool:
        return True

    def padded_logits(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        return capped(self.uncapped_logits(x, key), self.config.logit_cap)

    def _head(self, key: jax.Array | None) -> Dense:
        return with_dropout(self.lm_head, None if self.deterministic else key)

    def uncapped_logits(self, x: jax.Array, key: jax.Array | None) -> jax.Array:
        if self.config.tied:
            return project_to_logits(x, weight_of(self.embed).T)
        return jshard.constrain(widen(x, self._head(key))[0], "logits")

    def mean_loss(
        self, rows: Rows, key: jax.Array | None, z_loss: float, options: Mapping[str, Any]
    ) -> jshard.Mean:
        """`options` are for a router."""
        for name in options:
            raise jshard.ShardingError(f"{name} is for a mixture of experts, and this is none.")
        reading = Reading(rows.documents, positions=rows.positions)
        x = self.features(rows.tokens, *self.with_key(key, reading))
        total, metrics = self.total_loss(x, rows, key, z_loss)
        count = rows.weights.sum()
        return MeanWithMetrics(total, count, metrics) if z_loss else jshard.Mean(total, count)

    def total_loss(
        self, x: jax.Array, rows: Rows, key: jax.Array | None, z_loss: float
    ) -> tuple[jax.Array, dict[str, Any]]:
        """Over the targets, and the mean of each of its terms."""
        c, count = self.config, rows.weights.sum()
        how = HeadLoss(c.vocabulary, c.logit_cap, z_loss)
        if operands := self.head_operands(x, key):
            whole = Chunk(operands[0], rows.targets, rows.weights)
            total, z = head_loss(whole, operands[1], how, operands[2], rows.is_sparse)
        else:
            losses = cross_entropy(self.uncapped_logits(x, key), rows.targets, **vars(how))
            total, z = (losses.each * rows.weights).sum(), (losses.z * rows.weights).sum()
        metrics = {"cross_entropy": jshard.Mean(total - z, count)}
        return total, metrics | (
            {"output_z_loss": jshard.Mean(z / z_loss, count)} if z_loss else {}
        )

    def head_operands(
        self, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, bool] | None:
        """Those whose product is the logits, and whether the second is the embedding's table.

        None if the head is a user's own. LoRA with dropout cannot be merged, so it widens both.
        """
        if self.config.tied:
            return x, weight_of(self.embed), True
        if not is_open(head := self._head(key)):
            return None
        if (lora := lora_of(head)) is None or lora.key is None:
            return x, weight_of(head), False
        weight = base_weight(head)
        thin, b = lora.scale * lora.times_a(x), lora.b[...].astype(weight.dtype)
        return jnp.concatenate([x, thin], -1), jnp.concatenate([weight, b]), False


def loss(
    model: Decoder,
    batch: Mapping[str, Any],
    key: jax.Array | None = None,
    *,
    balancing: ArrayLike | None = None,
    z_loss: ArrayLike | None = None,
    headroom: float | None = None,
    bias_rate: float | None = None,
    output_z_loss: float | None = None,
) -> jshard.Mean:
    """The mean loss of predicting each of `batch["tokens"]` from those before it.

    `batch["mask"]`, of the same shape, weights each token as a target. With `batch["segments"]`,
    each run of equal values is a document that is read alone. `input_ids`, `labels`,
    `attention_mask` and `position_ids` mean what they do in transformers. A `key` turns dropout on.
    `output_z_loss` is the `z_loss` of `jshard.nn.cross_entropy`.

    A mixture of experts adds its router's losses times `balancing` (by default, the config's) and
    `z_loss` (by default, 0), and reports them. `headroom` is that of `jshard.nn.experts`. Where a
    router that trains has a balancing bias, a step on this loss moves that by `bias_rate`.
    """
    given = {"balancing": balancing, "z_loss": z_loss, "headroom": headroom, "bias_rate": bias_rate}
    weight = read_z_loss("output_z_loss", output_z_loss)
    options = {name: x for name, x in given.items() if x is not None}

    def mean(model: Decoder, batch: Mapping[str, Any], key: jax.Array | None) -> jshard.Mean:
        rows = read_batch(batch, every_token=model.config.reads_every_token)
        return model.mean_loss(rows, key, weight, options)

    return under_any_mesh(mean, model, batch, key)


def _mix_with_cache(
    mixer: Mixer, cache: nnx.Cache[Any], reading: Any, *arrays: jax.Array, **weights: Any
) -> jax.Array:
    if reading.lengths is not None:
        mixed, held = mixer.prefill(*arrays, lengths=reading.lengths, **weights)
    else:
        held = cache.get_raw_value()
        mixed, held = mixer.step(held, *arrays, positions=reading.positions, **weights)
    cache.set_raw_value(held)
    return mixed


def _is_token(config: Config) -> jax.Array:
    return jnp.arange(config.padded_vocabulary) < config.vocabulary
