"""Predict each target from the tokens before it."""

import dataclasses
import math
from typing import Any

import jax

from jshard import Mean, ShardingError
from jshard.data import Dataset
from jshard.models.finetuning.objectives.base import Metrics, Objective, Setting
from jshard.models.layers.decoder import Decoder, loss
from jshard.models.scoring import scores, with_perplexity
from jshard.trainer import Validation

_OF_EXPERTS = ("balancing", "z_loss", "headroom", "bias_rate")
_OF_LOSS = (*_OF_EXPERTS, "output_z_loss")


@dataclasses.dataclass(frozen=True)
class NextToken(Objective):
    reads = (*Objective.reads, *_OF_LOSS)

    def __post_init__(self) -> None:
        for name, value in self._options.items():
            flag = f"--{name.replace('_', '-')}"
            if name in _OF_EXPERTS and not self.config.routed_layers:
                model = self.flags.model
                raise ShardingError(f"{flag} is for a mixture of experts, and {model} is none.")
            if name == "bias_rate" and not getattr(self.config, "sigmoid_router", False):
                raise ShardingError(f"{self.flags.model} has no balancing bias for {flag} to move.")
            if not math.isfinite(value):
                raise ShardingError(f"{flag} must be a finite number.")

    @property
    def _options(self) -> dict[str, Any]:
        return {name: x for name in _OF_LOSS if (x := getattr(self.flags, name)) is not None}

    def loss(self, model: Decoder, batch: Any, key: jax.Array | None = None) -> Mean:
        return loss(model, batch, key, **self._options)

    def validation(self, dataset: Dataset, setting: Setting) -> Metrics:
        over_batches = Validation(scores, setting.plan, setting.validation_batches(dataset))
        return lambda model: with_perplexity(over_batches(model))
