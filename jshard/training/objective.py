"""A user's loss as a pure function of flat leaves, with all that it reports and changes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jshard.nn.activations import constrain_inputs
from jshard.sharding.plan import Plan
from jshard.training.losses import read_result
from jshard.utils.errors import ShardingError, nearest
from jshard.utils.trees import PyTree, leaves_with_paths, share_variables


def assemble(plan: Plan, structure: Any, leaves: Sequence[Any]) -> PyTree:
    """The parameter tree that user code is given."""
    tied_to = {p.path: p.tied_to for p in plan.placements if p.tied_to}
    return share_variables(structure.unflatten(leaves), tied_to)


@dataclasses.dataclass(frozen=True)
class Objective:
    loss_fn: Callable[..., Any]
    plan: Plan
    structure: Any

    def evaluate(
        self, leaves: Sequence[jax.Array], batch: PyTree, key: jax.Array | None
    ) -> tuple[dict[str, Any], dict[int, jax.Array]]:
        """The metrics as Means, and the new value of each untrained leaf that has one."""
        params = assemble(self.plan, self.structure, leaves)
        batch = constrain_inputs(batch)
        before = dict(leaves_with_paths(params))
        result = self.loss_fn(params, batch) if key is None else self.loss_fn(params, batch, key)
        means, updates = read_result(result)
        # NNX changes variables in place. Any that it adds, like intermediates, are not state, and
        # its transforms write even the trained ones back, unchanged.
        untrained = {p.path for p in self.plan.placements if not p.trainable}
        mutated = {path: x for path, x in leaves_with_paths(params) if path in untrained}
        changed = {}
        for path, x in [*mutated.items(), *leaves_with_paths(updates)]:
            if x is not before.get(path):
                position = self._position_to_update(path, jnp.shape(x))
                dtype = leaves[position].dtype
                changed[position] = x if jax.typeof(x).dtype == dtype else jnp.asarray(x, dtype)
        return means, changed

    def gradients(
        self, leaves: Sequence[jax.Array], batch: PyTree, key: jax.Array | None, scale: Any
    ) -> tuple[list[jax.Array], tuple[dict[str, Any], dict[int, jax.Array]]]:
        """The gradient of the mean loss times `scale`, and what `evaluate` returns."""

        def scaled_loss(trained: list[jax.Array]) -> tuple[jax.Array, Any]:
            means, changed = self.evaluate(self.with_trained(leaves, trained), batch, key)
            loss = means["loss"].value
            return loss if scale is None else loss * scale, (means, changed)

        return jax.grad(scaled_loss, has_aux=True)([leaves[i] for i in self.plan.trained])

    def with_trained(self, leaves: Sequence[Any], trained: Sequence[Any]) -> list[Any]:
        return replaced(leaves, dict(zip(self.plan.trained, trained, strict=True)))

    def _position_to_update(self, path: str, shape: tuple[int, ...]) -> int:
        plan = self.plan
        if path not in plan.positions:
            raise ShardingError(
                f"Output's updates has the path {path}, and the parameters do not. Give it the "
                "parameters' own layout, as in updates={'batch_stats': ...}. The nearest paths "
                f"are {nearest(path, plan.positions)}."
            )
        placement = plan.placements[plan.positions[path]]
        if placement.trainable:
            raise ShardingError(
                f"Output's updates has {path}, which the optimizer trains. Leave it out of the "
                "updates, or out of make_plan's trainable=."
            )
        if shape != placement.shape:
            raise ShardingError(
                f"The loss changes the shape of {path} from {placement.shape} to {shape}. "
                "An update must keep its leaf's shape."
            )
        return plan.positions[placement.tied_to or path]


def replaced(values: Sequence[Any], changes: dict[int, Any]) -> list[Any]:
    return [changes.get(i, x) for i, x in enumerate(values)]
