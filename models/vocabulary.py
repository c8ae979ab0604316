"""A model's embedding and head in another shape: for more tokens, or no longer one table."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jshard.models.creation import create
from jshard.models.layers.config import Config
from jshard.models.layers.decoder import Decoder
from jshard.models.layers.linear import base_weight
from jshard.models.lora import has_lora
from jshard.utils.current_mesh import no_mesh
from jshard.utils.errors import ShardingError, require_count
from jshard.utils.runtime.dispatch import paced


@no_mesh()
def grow_vocabulary(model: Decoder, size: int) -> Decoder:
    """A copy of `model` with at least `size` tokens, for a tokenizer to which some were added.

    A new token's row in the embedding, and in the head, is the mean of the others. So its logit is
    the mean logit, and the model predicts almost what it did.
    """
    if not isinstance(model, Decoder):
        raise ShardingError(
            f"grow_vocabulary takes one of jshard's models, not a {type(model).__name__}."
        )
    require_count("size", size)
    if has_lora(model):
        raise ShardingError("This model has LoRA. Grow its vocabulary first, and then add that.")
    before = model.config.vocabulary
    config = dataclasses.replace(model.config, vocabulary=max(int(size), before))
    table = _grown(base_weight(model.embed), before, config, axis=0)
    head = None if config.tied else _grown(base_weight(model.lm_head), before, config, axis=1)
    return with_tables(model, config, table, head)


def with_tables(model: Decoder, config: Config, table: Any, head: Any) -> Decoder:
    """A copy of `model` for `config`, which may differ in `vocabulary` and `tied`."""
    new = jax.eval_shape(lambda: create(config, layers=1))
    copy = jax.tree.map(lambda x: x, model)
    copy.config, copy.embed = config, jax.tree.map(lambda _: table, new.embed)
    if not config.tied:
        copy.lm_head = jax.tree.map(lambda _: head, new.lm_head)
    return copy


def laid_out_like(x: Any, other: Any) -> jax.Array:
    """`x` in the shards of `other`, if it has some and they divide `x` too."""
    sharding = None if isinstance(other, jax.core.Tracer) else getattr(other, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return jnp.asarray(x)
    try:
        sharding.shard_shape(x.shape)
    except ValueError:
        sharding = NamedSharding(sharding.mesh, jax.P())
    return paced(jax.device_put(x, sharding))


def _grown(table: jax.Array, before: int, config: Config, axis: int) -> jax.Array:
    grown = _with_mean_rows(table, before, config.vocabulary, config.padded_vocabulary, axis)
    return laid_out_like(paced(grown), table)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _with_mean_rows(table: jax.Array, before: int, size: int, padded: int, axis: int) -> jax.Array:
    rows = jnp.moveaxis(table, axis, 0)
    rows = jnp.pad(rows, ((0, padded - len(rows)), (0, 0)))
    token = jnp.arange(padded)[:, None]
    mean = rows.mean(0, dtype=jnp.float32, where=token < before).astype(rows.dtype)
    return jnp.moveaxis(jnp.where((token >= before) & (token < size), mean, rows), 0, axis)
