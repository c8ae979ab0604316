"""What a model makes of given tokens: each one's log-probability, and a dataset's loss."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

import jshard
from jshard.models.layers.any_mesh import under_any_mesh
from jshard.models.layers.batch import as_tokens, read_batch
from jshard.models.layers.branches import Branches
from jshard.models.layers.decoder import Decoder, Reading
from jshard.nn.head import head_scores
from jshard.nn.head_chunks import Chunk, HeadLoss
from jshard.nn.logits import cross_entropy
from jshard.trainer import Validation
from jshard.utils.errors import ShardingError, require_positive

_OF_BRANCHES = {"tokens", "mask", "branches"}


def log_probs(
    model: Decoder,
    batch: Mapping[str, Any],
    key: jax.Array | None = None,
    *,
    temperature: float = 1.0,
) -> jax.Array:
    """Each target's log-probability given the tokens before it, in float32, with no whole logits.

    It has the tokens' shape, with 0 for the first token and for any other that is no target.
    `batch` and `key` are as for `loss`. The logits are divided by `temperature`.

    Texts that share a prompt may share a row. `batch["branches"]`, of `[batch, texts, length]`,
    then has the places of each text's tokens in its row, padded with -1 on the right.
    """
    temperature = require_positive("temperature", temperature)

    def run(model: Decoder, batch: Mapping[str, Any], key: jax.Array | None) -> jax.Array:
        (x, targets, weights), is_sparse = _predictions(model, batch, key)
        how, is_target = _head_loss(model, temperature), weights != 0
        if operands := model.head_operands(x, key):
            x, head, is_tied = operands
            options: Any = vars(how) | {"tied": is_tied, "reduction": "none", "sparse": is_sparse}
            x = x if temperature == 1 else x / temperature
            found = -jshard.nn.cross_entropy(x, head, targets, is_target, **options)
        else:
            logits = model.uncapped_logits(x, key) / temperature
            found = jnp.where(is_target, -cross_entropy(logits, targets, **vars(how)).each, 0)
        if "branches" in batch:
            return found
        seq = jnp.shape(batch["tokens" if "tokens" in batch else "input_ids"])[1]
        return jnp.pad(found[:, : seq - 1], ((0, 0), (1, 0)))

    return under_any_mesh(run, model, batch, key)


def evaluate(model: Decoder, batches: Any, plan: jshard.Plan) -> dict[str, Any]:
    """The `loss`, `perplexity`, `accuracy` and number of `targets` of a list or dataset of batches.

    The loss is the total over the count of targets. The accuracy is the share of the targets that
    were the likeliest token.
    """
    return with_perplexity(Validation(scores, plan, batches)(model))


def with_perplexity(found: Mapping[str, Any]) -> dict[str, Any]:
    mean = float(found["loss"])
    return {
        "loss": mean,
        "perplexity": math.exp(mean) if mean < math.log(1e300) else math.inf,
        "accuracy": float(found["accuracy"]),
        "targets": int(found["targets"]),
    }


def scores(model: Decoder, batch: Mapping[str, Any]) -> jshard.Output:
    """The cross-entropy alone, with no router's terms. It has no gradient."""
    (x, targets, weights), is_sparse = _predictions(model, batch, None)
    if operands := model.head_operands(x, None):
        whole = Chunk(operands[0], targets, weights)
        total, right = head_scores(whole, operands[1], _head_loss(model), operands[2], is_sparse)
    else:
        found = cross_entropy(model.uncapped_logits(x, None), targets, **vars(_head_loss(model)))
        total, right = (found.each * weights).sum(), (found.is_best * weights).sum()
    count = weights.sum()
    metrics = {"accuracy": jshard.Mean(right, count), "targets": jshard.Sum((weights != 0).sum())}
    return jshard.Output(jshard.Mean(total, count), metrics)


def _head_loss(model: Decoder, temperature: float = 1.0) -> HeadLoss:
    cap = model.config.logit_cap
    return HeadLoss(model.config.vocabulary, cap and cap / temperature)


def _predictions(
    model: Decoder, batch: Mapping[str, Any], key: jax.Array | None
) -> tuple[Chunk, bool]:
    """What the head reads, with its targets, and whether many positions may have none."""
    if not isinstance(batch, Mapping) or "branches" not in batch:
        rows = read_batch(batch, every_token=model.config.reads_every_token)
        reading = Reading(rows.documents, positions=rows.positions)
        x = model.features(rows.tokens, *model.with_key(key, reading))
        return Chunk(x, rows.targets, rows.weights), rows.is_sparse
    tokens, places = _read_branches(batch)
    branches = Branches.of(places, tokens.shape[1])
    documents = jnp.where(branches.is_text, 0, -1)
    reading = Reading(documents, positions=branches.positions, branches=branches)
    x = model.features(tokens, *model.with_key(key, reading))
    weights = jnp.asarray(batch["mask"], jnp.float32) * branches.is_text * (branches.positions > 0)
    return Chunk(branches.previous(x), tokens, weights), True


def _read_branches(batch: Mapping[str, Any]) -> tuple[jax.Array, jax.Array]:
    shapes = {name: jnp.shape(x) for name, x in batch.items()}
    places = shapes["branches"]
    is_whole = shapes.keys() == _OF_BRANCHES and shapes["mask"] == shapes["tokens"]
    if not is_whole or len(places) != 3 or places[:1] != shapes["tokens"][:1]:
        raise ShardingError(
            f"The batch has {shapes}. With branches, of [batch, texts, length], give just tokens "
            "and a mask, of [batch, seq]."
        )
    return as_tokens(batch["tokens"]), jnp.asarray(batch["branches"], jnp.int32)
