"""What tells one program's model, optimizer and data from another's."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax.extend import core

from jshard.sharding.plan import Plan
from jshard.sharding.scope import following
from jshard.step.optimizer_update import update
from jshard.step.state import TrainState
from jshard.trainer.run import Identity
from jshard.utils.errors import ShardingError
from jshard.utils.trees import PyTree, leaves_with_paths

_PROJECTIONS, _TOLERANCE = 3, 1e-3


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


def of_batch(batch: PyTree) -> dict[str, Any]:
    """For each array its shape and a digest. Floats get sums, as machines round them unalike."""
    found: dict[str, dict[str, Any]] = {}
    for path, x in leaves_with_paths(batch):
        found[path] = {"shape": list(np.shape(x))}
        if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        if isinstance(x, jax.Array) and jax.process_count() > 1:
            continue  # Reading it may take the other processes.
        values = np.ravel(x)
        if values.dtype.kind in "biu":
            found[path]["digest"] = hashlib.sha256(values.astype("<i8").data).hexdigest()[:16]
        elif jax.dtypes.issubdtype(values.dtype, np.floating):
            values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
            signs = (
                np.random.RandomState(i).randint(2, size=len(values), dtype=bool)
                for i in range(_PROJECTIONS)
            )
            sums = [float(np.where(s, values, -values).sum(dtype=np.float64)) for s in signs]
            found[path] |= {
                "sums": sums,
                "norm": float(np.square(values, dtype=np.float64).sum() ** 0.5),
            }
    return found


def batch_difference(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    """In words, of the arrays that both have."""
    for path in (path for path in before if path in now):
        old, new, name = before[path], now[path], path or "its array"
        if old["shape"] != new["shape"]:
            return (
                f"{name} has the shape {tuple(old['shape'])} there, and {tuple(new['shape'])} here"
            )
        sums = zip(old.get("sums", ()), new.get("sums", ()), strict=False)
        has_moved = any(abs(x - y) > _TOLERANCE * old["norm"] for x, y in sums)
        if has_moved or len({x["digest"] for x in (old, new) if "digest" in x}) > 1:
            return f"{name} holds other values"
    return None


def of_optimizer(tx: optax.GradientTransformation, state: TrainState, plan: Plan) -> dict[str, str]:
    """A digest of its update's numbers, such as the rates, keyed by what else can change them."""
    leaves, structure = plan.flatten(state.params), jax.tree.structure(state.arrays)
    shapes = [jax.ShapeDtypeStruct(leaves[i].shape, leaves[i].dtype) for i in plan.trained]

    def first_update(leaves: list[jax.Array], loss: jax.Array) -> Any:
        params = plan.trained_tree(structure, leaves)
        return update(tx, params, tx.init(params), params, loss, lambda _: loss)

    with following(plan):
        traced = jax.make_jaxpr(first_update)(shapes, 0.0)
    setting = jax.__version__, optax.__version__, [x.shape for x in shapes], dict(plan.mesh.shape)
    return {_digest(setting): _digest([*_numbers(traced)])}


def _numbers(value: Any) -> Iterator[Any]:
    if isinstance(value, core.ClosedJaxpr):
        yield from (_number(x) for x in value.consts)
        value = value.jaxpr
    if isinstance(value, core.Jaxpr):
        for equation in value.eqns:
            literals = (x for x in equation.invars if isinstance(x, core.Literal))
            yield from (_number(x.val) for x in literals)
            yield from _numbers(list(equation.params.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _numbers(item)


def _number(x: Any) -> Any:
    """None for an array, a random key, or what only other processes hold."""
    is_number = np.ndim(x) == 0 and jax.dtypes.issubdtype(jax.typeof(x).dtype, np.number)
    return np.asarray(x).tolist() if is_number and getattr(x, "is_fully_replicated", True) else None


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
