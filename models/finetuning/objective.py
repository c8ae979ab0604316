"""What a run learns: how records become batches, and the loss, its metrics and its FLOPs."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jshard import Plan, ShardingError
from jshard.data import Dataset, read
from jshard.models.finetuning.flags import JobFlags
from jshard.models.layers.config import Config
from jshard.models.layers.decoder import loss
from jshard.trainer import Validation

_OF_EXPERTS = ("balancing", "z_loss", "headroom", "bias_rate")


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    flags: JobFlags
    config: Config

    @abc.abstractmethod
    def read(self, data: Any, **options: Any) -> Dataset:
        """Its arguments are those of `jshard.data.read`."""

    @abc.abstractmethod
    def batch_shapes(self, batch: int, seq: int) -> dict[str, jax.ShapeDtypeStruct]: ...

    def batches(self, dataset: Dataset, batch: int, *, seed: int, epochs: int | None) -> Any:
        """Anything that `jshard.trainer.train` takes, such as a function of a step and a state."""
        return dataset.batches(batch, seed=seed, epochs=epochs)

    @property
    @abc.abstractmethod
    def loss(self) -> Callable[..., Any]: ...

    @abc.abstractmethod
    def validation(self, plan: Plan, batches: Any) -> Callable[[Any], Mapping[str, Any]]:
        """From the parameters to the metrics on `batches`."""

    @abc.abstractmethod
    def flops_per_token(self, plan: Plan, seq: int) -> int: ...


class NextToken(Objective):
    """Predict each target from the tokens before it."""

    def read(self, data: Any, **options: Any) -> Dataset:
        return read(data, mask_documents=self.flags.mask_documents, **options)

    def batch_shapes(self, batch: int, seq: int) -> dict[str, jax.ShapeDtypeStruct]:
        keys = ("tokens", "segments") if self.flags.mask_documents else ("tokens",)
        return dict.fromkeys(keys, jax.ShapeDtypeStruct((batch, seq), jnp.int32))

    @property
    def loss(self) -> Callable[..., Any]:
        given = {name: getattr(self.flags, name) for name in (*_OF_EXPERTS, "output_z_loss")}
        options = {name: value for name, value in given.items() if value is not None}
        for name, value in options.items():
            flag = f"--{name.replace('_', '-')}"
            if name in _OF_EXPERTS and not self.config.routed_layers:
                model = self.flags.model
                raise ShardingError(f"{flag} is for a mixture of experts, and {model} is none.")
            if name == "bias_rate" and not getattr(self.config, "sigmoid_router", False):
                raise ShardingError(f"{self.flags.model} has no balancing bias for {flag} to move.")
            if not math.isfinite(value):
                raise ShardingError(f"{flag} must be a finite number.")
        return functools.partial(loss, **options) if options else loss

    def validation(self, plan: Plan, batches: Any) -> Callable[[Any], Mapping[str, Any]]:
        over_batches = Validation(loss, plan, batches)

        def validate(params: Any) -> dict[str, float]:
            found = over_batches(params)
            mean = float(found.get("cross_entropy", found["loss"]))  # with no router's terms
            return {
                "loss": mean,
                "perplexity": math.exp(mean) if mean < math.log(1e300) else math.inf,
            }

        return validate

    def flops_per_token(self, plan: Plan, seq: int) -> int:
        """6 N and the token mixers': N has no input embedding, and attention counts whole.

        A frozen weight gets no gradient, so counts 4 times. Of experts, N has those used.
        """
        config, lookups = self.config, ("embed/", "positions/", "lm_head/")
        body = sum(
            (4 + 2 * p.trainable) * round(math.prod(p.shape) * config.share_used(p.path))
            for p in plan.placements
            if not p.path.startswith(lookups) and not p.path.endswith("/scales")
        )
        head = plan.placements[plan.positions["embed/embedding"]]
        mixing = sum(config.mixing_flops(layer, seq) for layer in range(config.layers))
        return body + (4 + 2 * head.trainable) * config.vocabulary * config.width + mixing
