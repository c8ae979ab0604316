"""What tells one Python program's run from another's, on any mesh."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jshard.step.state import TrainState
from jshard.trainer.record import Identity
from jshard.utils.errors import ShardingError
from jshard.utils.trees import leaves_with_paths


def identity_of(
    state: TrainState, rng: jax.Array | None, given: Mapping[str, Any] | None
) -> Identity:
    """A checkpoint also holds each array's name, shape and dtype, and refuses others itself."""
    try:
        own = json.loads(json.dumps(dict(given or {}), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ShardingError(f"identity= must be a dict that JSON holds: {error}.") from error
    return {
        "model": {"parameters": parameter_count(state)},
        "optimizer": {"transformations": " ".join(_transformations(state.opt_state))},
        "random key": {"rng=": None if rng is None else jax.random.key_data(rng).tolist()},
        "identity=": {"keys": sorted(own), **{f"[{name!r}]": x for name, x in own.items()}},
    }


def parameter_count(state: TrainState) -> int:
    """Without the padding, which depends on the mesh."""
    unpadded = getattr(state.params, "unpadded_shapes", {})
    leaves = leaves_with_paths(state.arrays)
    return sum(math.prod(unpadded.get(path, x.shape)) for path, x in leaves)


def _transformations(opt_state: Any) -> Iterator[str]:
    """The kind of each state in an optax chain. Adam and AdamW differ only in an empty one."""
    if hasattr(opt_state, "_fields"):
        yield type(opt_state).__name__ if opt_state else "EmptyState"
        for name in opt_state._fields:
            if name.startswith("inner"):
                yield from _transformations(getattr(opt_state, name))
    elif isinstance(opt_state, tuple | list):
        for part in opt_state:
            yield from _transformations(part)
    elif isinstance(opt_state, dict):
        for label in sorted(opt_state, key=str):
            yield from _transformations(opt_state[label])
