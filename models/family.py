"""All that jshard needs to know of one family of models."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec as P

from jshard import ShardingError
from jshard.models.decoder import Config, Decoder

# Megatron's layout, with the residual stream split by sequence between the matmuls.
ACTIVATION_RULES = {
    "@residual": P("data", "model", None),  # batch, seq, width
    "@hidden": P("data", None, None),  # what the column-parallel matmuls read
    "@heads": P("data", None, "model", None),  # batch, seq, heads, head_dim
    "@mlp": P("data", None, "model"),
    "@logits": P("data", None, "model"),
}


def vocabulary_rules(config: Config) -> dict[str, P]:
    head = {} if config.tied else {"lm_head/kernel": P(None, "model")}
    return {"embed/embedding": P("model", None), **head}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where a parameter lies in a Hugging Face checkpoint. `{}` in `name` is the layer."""

    name: str
    shape: tuple[int, ...]
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray  # then reshaped, or padded


@dataclasses.dataclass(frozen=True)
class Family:
    model_type: str
    config: type[Config]
    model: Callable[..., Decoder]
    presets: Mapping[str, Config]
    rules: Callable[[Any], dict[str, P]]
    read_config: Callable[[Mapping[str, Any]], Config]
    tensors: Callable[[Any], dict[str, Tensor]]  # by path, with * for the layer
    prefix: str  # which a checkpoint of the bare model leaves off its names
    ignored: tuple[str, ...]  # endings of tensors that are not weights


def require(settings: Mapping[str, Any], name: str, *allowed: Any) -> Any:
    """A field of config.json that must be one of `allowed`, the first being its default."""
    value = settings.get(name, allowed[0])
    if value not in allowed:
        raise ShardingError(
            f"{name} is {value!r}, and jshard supports only {' or '.join(map(repr, allowed))}"
        )
    return value
