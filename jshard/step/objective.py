"""A user's loss as a pure function of flat leaves, with all that it reports and changes."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jshard.ir.tracing import Traced
from jshard.nn.activations import constrain_inputs
from jshard.recognition.rewrite import recognized
from jshard.sharding.microbatches import microbatch
from jshard.sharding.plan import Plan
from jshard.sharding.user_code import trace_model
from jshard.step.batch import constrain_batch
from jshard.step.losses import AfterStep, MeanWithMetrics, as_total, read_result
from jshard.utils.errors import ShardingError, nearest
from jshard.utils.statics import Statics
from jshard.utils.trees import PyTree, leaves_with_paths, nodes_with_paths, share_variables

# Among the metrics, by leaf, so that they are added up over microbatches and stages as those are.
AFTER_STEP = "jshard.after_step"


class Inputs(NamedTuple):
    """What one microbatch's gradient takes beside the leaves, in the order of its program."""

    batch: PyTree
    extras: PyTree = None  # with None for each leaf that is not an array
    key: jax.Array | None = None
    scale: jax.Array | None = None


def assemble(plan: Plan, structure: Any, statics: Statics, leaves: Sequence[Any]) -> PyTree:
    """The parameter tree that user code is given."""
    tied_to = {p.path: p.tied_to for p in plan.placements if p.tied_to}
    params = share_variables(statics.merge(structure.unflatten(leaves)), tied_to)
    if plan.compute_dtype is not None:
        # Alone among NNX's layers, it takes its table's dtype for its own when it is made.
        for layer in jax.tree.leaves(params, lambda node: isinstance(node, nnx.Embed)):
            if isinstance(layer, nnx.Embed) and layer.dtype == layer.param_dtype:
                layer.dtype = layer.embedding.dtype
    return params


@dataclasses.dataclass(frozen=True)
class FlatLoss:
    loss_fn: Callable[..., Any]
    plan: Plan
    structure: Any
    statics: Statics
    static_extras: Statics = dataclasses.field(default_factory=Statics)

    def evaluate(
        self, leaves: Sequence[jax.Array], inputs: Inputs
    ) -> tuple[dict[str, Any], dict[int, jax.Array]]:
        """The metrics, and the new value of each untrained leaf that has one."""
        return recognized(self._as_written, self.plan, leaves, *inputs)

    def trace_gradients(self, *inputs: Any) -> Traced:
        """Of `gradients`, for `Inputs` like these."""
        if self.plan.recognize:
            # Recognition traces the loss first, after which a custom derivative that closes over
            # one of its arrays can no longer be taken.
            with contextlib.suppress(jax.errors.UnexpectedTracerError):
                traced = trace_model(self.gradients, self.plan, *inputs)
                if not traced.has_leaked_tracer:
                    return traced
        plan = dataclasses.replace(self.plan, recognize=False)
        return trace_model(dataclasses.replace(self, plan=plan).gradients, plan, *inputs)

    def _as_written(
        self, leaves: Sequence[jax.Array], *given: Any
    ) -> tuple[dict[str, Any], dict[int, jax.Array]]:
        inputs = Inputs(*given)
        params = assemble(self.plan, self.structure, self.statics, leaves)
        arguments = [constrain_inputs(inputs.batch)]
        if inputs.key is not None:
            arguments.append(inputs.key)
        # NNX lets only the trace that made a module change it, so each gets its own.
        extras = self.static_extras.merge(jax.tree.map(lambda x: x, inputs.extras or {}))
        before = dict(leaves_with_paths(params))
        result = self.loss_fn(params, *arguments, **extras)
        means, updates = read_result(result)
        if after_step := self._after_step(result, updates):
            means[AFTER_STEP] = after_step
        updates = jax.tree.map(lambda x: None if _is_late(x) else x, updates, is_leaf=_is_late)
        # NNX changes variables in place. Any that it adds, like intermediates, are not state, and
        # its transforms write even the trained ones back, unchanged.
        untrained = {p.path for p in self.plan.placements if not p.trainable}
        mutated = {path: x for path, x in leaves_with_paths(params) if path in untrained}
        changed = {}
        for path, x in [*mutated.items(), *leaves_with_paths(updates)]:
            if x is not before.get(path):
                position = self._position_to_update(path, jnp.shape(x))
                dtype = self.plan.placements[position].dtype
                changed[position] = x if jax.typeof(x).dtype == dtype else jnp.asarray(x, dtype)
        return means, changed

    def gradients(
        self, leaves: Sequence[jax.Array], *arguments: Any
    ) -> tuple[list[jax.Array], tuple[dict[str, Any], dict[int, jax.Array]]]:
        """The gradient of the mean loss times its scale, and what `evaluate` returns."""
        inputs = Inputs(*arguments)

        def scaled_loss(trained: list[jax.Array]) -> tuple[jax.Array, Any]:
            means, changed = self.evaluate(self.with_trained(leaves, trained), inputs)
            loss = means["loss"].value
            return loss if inputs.scale is None else loss * inputs.scale, (means, changed)

        return jax.grad(scaled_loss, has_aux=True)([leaves[i] for i in self.plan.trained])

    def with_trained(self, leaves: Sequence[Any], trained: Sequence[Any]) -> list[Any]:
        return replaced(leaves, dict(zip(self.plan.trained, trained, strict=True)))

    def _after_step(self, result: Any, updates: PyTree) -> dict[int, AfterStep]:
        found = {path: x for path, x in nodes_with_paths(updates, _is_late) if _is_late(x)}
        if isinstance(loss := getattr(result, "loss", result), MeanWithMetrics):
            for ending, update in loss.updates.items():
                found |= dict.fromkeys(self._beside_trained(ending), update)
        return {
            self._position_to_update(path, None): dataclasses.replace(x, value=as_total(x.value))
            for path, x in found.items()
        }

    def _beside_trained(self, ending: str) -> list[str]:
        placements = self.plan.placements
        owners = {p.path.rpartition("/")[0] for p in placements if p.trainable}
        paths = [p.path for p in placements if f"/{p.path}".endswith(f"/{ending}")]
        paths = [path for path in paths if path.rpartition("/")[0] in owners]
        if len(paths) > 1:
            raise ShardingError(
                f"The loss updates {ending}, which could be {paths[0]} or {paths[1]}. Return its "
                "total and count as a jshard.Mean, with its updates under the model's own path."
            )
        return paths

    def _position_to_update(self, path: str, shape: tuple[int, ...] | None) -> int:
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
        if shape not in (None, placement.shape):
            raise ShardingError(
                f"The loss changes the shape of {path} from {placement.shape} to {shape}. "
                "An update must keep its leaf's shape."
            )
        return plan.positions[placement.tied_to or path]


def _is_late(node: Any) -> bool:
    return isinstance(node, AfterStep)


def replaced(values: Sequence[Any], changes: dict[int, Any]) -> list[Any]:
    return [changes.get(i, x) for i, x in enumerate(values)]


def microbatch_inputs(whole: Inputs, index: jax.Array | int, plan: Plan) -> Inputs:
    """One microbatch's examples and key. The extras are never split."""
    batch = constrain_batch(microbatch(whole.batch, index, plan.microbatches), plan.axes)
    key = None if whole.key is None else jax.random.fold_in(whole.key, index)
    return whole._replace(batch=batch, key=key)
