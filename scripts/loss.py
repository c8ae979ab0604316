"""The loss that the flags describe."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jshard.models
from jshard import ShardingError
from jshard.models.families.mixture.model import MixtureConfig
from jshard.models.layers.decoder import Config
from jshard.scripts.flags import JobFlags


def loss_for(flags: JobFlags) -> Callable[..., Any]:
    options: dict[str, Any] = _options(flags)
    return functools.partial(jshard.models.loss, **options) if options else jshard.models.loss


def check_loss_flags(flags: JobFlags, config: Config) -> None:
    for name, value in _options(flags).items():
        flag = f"--{name.replace('_', '-')}"
        if not isinstance(config, MixtureConfig):
            raise ShardingError(f"{flag} is for a mixture of experts, and {flags.model} is none.")
        if not math.isfinite(value):
            raise ShardingError(f"{flag} must be a finite number.")


def _options(flags: JobFlags) -> dict[str, float]:
    given = {name: getattr(flags, name) for name in ("balancing", "z_loss", "headroom")}
    return {name: value for name, value in given.items() if value is not None}
