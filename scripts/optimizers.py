"""The optimizer that the commands train with."""

import jax
import optax

from jshard.trees import PyTree, leaves_with_paths


def make_optimizer(learning_rate: float, steps: int) -> optax.GradientTransformation:
    """AdamW with clipping: a warm-up over a tenth of the run, then a cosine down to a tenth."""
    warmup = max(1, steps // 10)
    schedule = optax.warmup_cosine_decay_schedule(
        learning_rate / (warmup + 1), learning_rate, warmup, warmup + steps, learning_rate / 10
    )
    adamw = optax.adamw(schedule, b2=0.95, weight_decay=0.1, mask=_decayed)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


def _decayed(params: PyTree) -> PyTree:
    """By name, since a stack of norms or biases has a matrix's rank."""
    flags = [path.endswith(("kernel", "embedding")) for path, _ in leaves_with_paths(params)]
    return jax.tree.unflatten(jax.tree.structure(params), flags)
