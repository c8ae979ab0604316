"""A step's metrics as a row of the logs holds them."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard.utils.errors import ShardingError
from jshard.utils.trees import leaves_with_paths


def on_host(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers and nested lists of them, named by their paths. A complex number is a pair."""
    leaves = leaves_with_paths(jax.device_get(dict(metrics)))
    return {path: _plain(np.asarray(x)) for path, x in leaves}


def for_json(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {name: for_json(x) for name, x in value.items()}
    if isinstance(value, list):
        return [for_json(x) for x in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def require_free_names(metrics: Mapping[str, Any], taken: Collection[str]) -> None:
    for name in (path for path, _ in leaves_with_paths(dict(metrics)) if path in taken):
        raise ShardingError(
            f"The loss has a metric named {name!r}, which the run's logs use for a figure of "
            "their own. Rename it."
        )


def _plain(x: np.ndarray) -> Any:
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        x = np.stack([x.real, x.imag], axis=-1)
    return (x.astype(float) if jnp.issubdtype(x.dtype, jnp.floating) else x).tolist()
