"""Extend the context of a model with rotary positions."""

import jax

from jshard.models.layers.config import Config
from jshard.models.layers.decoder import Decoder
from jshard.utils.errors import ShardingError, require_count


def extend_context(model: Decoder, length: int) -> Decoder:
    """The same weights, with positions stretched for `length` tokens. `export` records it.

    A model with plain rotary positions gets YaRN. One that stretches them already has its own
    factor raised. Either needs fine-tuning on long text to do well.
    """
    extended = jax.tree.map(lambda x: x, model)
    extended.config = extended_config(model.config, length)
    return extended


def extended_config(config: Config, length: int) -> Config:
    require_count("The extended context", length)
    if length <= config.context:
        raise ShardingError(
            f"The model's context is {config.context:,} tokens already, so {length:,} does not "
            "extend it. Give a larger number, or none."
        )
    return config.extended_to(int(length))
