"""The optimizers and schedules that the commands train with."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from jshard.models.optimizers import muon
from jshard.utils.trees import PyTree, global_norm, leaves_with_paths

Optimizer = Literal["adamw", "adafactor", "lion", "muon", "sgd"]
Schedule = Literal["cosine", "linear", "wsd", "constant"]

_DIRECTIONS: dict[Optimizer, Callable[[], optax.GradientTransformation]] = {
    "adamw": functools.partial(optax.scale_by_adam, b2=0.95),
    "adafactor": lambda: optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0)),
    "lion": optax.scale_by_lion,
    "muon": functools.partial(muon, -1.0, adam_b2=0.95),  # At this rate it only gives a direction.
    "sgd": functools.partial(optax.trace, 0.9),
}
DECAYED = ("kernel", "embedding")
_FACTORS = ("lora/a", "lora/b")
# What each needs of AdamW's learning rate.
RATE_FACTORS: dict[Optimizer, float] = {
    "adamw": 1,
    "adafactor": 1,
    "lion": 0.2,
    "muon": 1,
    "sgd": 30,
}


def make_schedule(
    peak: float,
    steps: int,
    kind: Schedule = "cosine",
    *,
    warmup: int | None = None,
    decay_to: float = 0.1,
    decay_steps: int | None = None,
) -> optax.Schedule:
    """A linear warm-up, by default over a tenth of the run, and then a decay to `decay_to * peak`.

    "wsd" holds the peak until the last `decay_steps`, or fifth of the run, and then falls linearly.
    """
    warmup = max(1, steps // 10) if warmup is None else warmup
    rest = max(1, steps - 1 - warmup)
    fall = min(rest, decay_steps or max(1, steps // 5)) if kind == "wsd" else rest
    if kind == "cosine":
        decay = optax.cosine_decay_schedule(peak, rest, decay_to)
    else:
        end = peak if kind == "constant" else peak * decay_to
        decay = optax.linear_schedule(peak, end, fall, transition_begin=rest - fall)
    if not warmup:
        return decay
    rise = optax.linear_schedule(peak / (warmup + 1), peak, warmup)
    return optax.join_schedules([rise, decay], [warmup])


def make_optimizer(
    learning_rate: float | optax.Schedule,
    steps: int,
    kind: Optimizer = "adamw",
    *,
    weight_decay: float = 0.1,
    clip: float = 1.0,
    decays_lora: bool = True,
) -> optax.GradientTransformation:
    """Clip to a global norm (unless it is 0), and decay only matrices, apart from the gradient.

    A number for `learning_rate` is the peak of the default schedule.
    """
    schedule = learning_rate if callable(learning_rate) else make_schedule(learning_rate, steps)
    descent = optax.chain(
        _DIRECTIONS[kind](),
        optax.add_decayed_weights(weight_decay, functools.partial(decayed, lora=decays_lora)),
        optax.scale_by_learning_rate(schedule),
    )
    return optax.chain(_clip(clip) if clip else optax.identity(), descent)


def _clip(limit: float) -> optax.GradientTransformation:
    """optax's own clipping makes a gradient zero if its square overflows."""

    def clipped(gradients: PyTree, _: PyTree) -> PyTree:
        norm = global_norm(gradients)
        return jax.tree.map(
            lambda g: jnp.where(norm < limit, g, (g / norm * limit).astype(g.dtype)), gradients
        )

    return optax.stateless(clipped)


def decayed(params: PyTree, lora: bool = True) -> PyTree:
    """By name, since a stack of norms or biases has a matrix's rank."""
    flags = [path.endswith(DECAYED + _FACTORS * lora) for path, _ in leaves_with_paths(params)]
    return jax.tree.unflatten(jax.tree.structure(params), flags)
