"""What comes before the layers (the embedding) and after them (the head and the loss).

The stages share this work evenly: in each round, every stage does it for one microbatch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jshard.ir.on_stages import for_each_stage
from jshard.ir.program import Program
from jshard.passes.weights import weights_of
from jshard.sharding.plan import Plan
from jshard.sharding.plan.stages import on_one_stage
from jshard.step.losses import are_largest, combined, divisor, neutral
from jshard.step.objective import Inputs, microbatch_inputs
from jshard.step.pipeline.cut import Cut
from jshard.step.pipeline.segment import Arrays, Segment
from jshard.step.pipeline.stack_kernels import weighted
from jshard.step.pipeline.storage import Collector, cast
from jshard.utils.trees import PyTree


class Ends:
    def __init__(self, plan: Plan, cut: Cut, leaves: Sequence[jax.Array], whole: Inputs) -> None:
        self._plan, self._cut, self._leaves = plan, cut, leaves
        self._whole, self._scale = whole._replace(scale=None), whole.scale
        self.state, self._history = self._advance_state()
        self.fixed = self._run_once(*cut.part(cut.fixed), {}, 0)
        inputs, arrays = [x.abstract for x in cut.inputs], len(jax.tree.leaves(whole.batch))

        start, self._start_leaves = cut.part(cut.travelling)
        self._start = self._segment(
            lambda weights, inputs: start(*weights, *inputs),
            self._start_leaves,
            inputs,
            wanted=(),
            seeds=cut.differentiable,
            batch_arrays=arrays,
        )

        last, (means, self._structure) = cut.loop.last, jax.tree.flatten(cut.means)
        self._are_largest = are_largest(cut.means)
        finish, self._finish_leaves = cut.part(means, last)

        def loss(weights: Arrays, inputs: Arrays) -> Arrays:
            results = finish(*weights, *inputs[len(last) :], *inputs[: len(last)])
            return [jax.tree.unflatten(self._structure, results)["loss"].value, *results]

        self._finish = self._segment(
            loss,
            self._finish_leaves,
            [*(x.abstract for x in last), *inputs],
            wanted=[i for i in cut.differentiable if i < len(last)],
            seeds=[0],
            batch_arrays=len(last) + arrays,
        )
        self._fetched: dict[tuple[int, bool], jax.Array] = {}
        self._start_weights = self._fetch(self._start, self._start_leaves)
        self._finish_weights = self._fetch(self._finish, self._finish_leaves)

    @property
    def has_trained_start(self) -> bool:
        return bool(self._start.trained)

    def zeros(self) -> dict[str, PyTree]:
        stages = self._plan.schedule.stages
        nothing = map(neutral, self._finish.results[1:], self._are_largest)
        means = [jnp.broadcast_to(x, (stages, *x.shape)) for x in nothing]
        return {"start": self._start.zeros(), "finish": self._finish.zeros(), "means": means}

    def start(self, number: jax.Array) -> Arrays:
        """What enters the layers in that round."""
        program = self._start.forward_only()

        def one(index: jax.Array, _: jax.Array) -> Arrays:
            weights = self._at(self._start_weights, self._start_leaves, index)
            return program(*weights, *self._inputs(index))

        return self._deal(one, number)

    def finish(self, number: jax.Array, load: Arrays, totals: Any) -> tuple[Arrays, Any]:
        """The cotangents that go back into the layers, and last what each microbatch counts for."""
        program, cut, segment = self._finish.whole(), self._cut, self._finish
        seed = jnp.asarray(1 if self._scale is None else self._scale, segment.results[0].dtype)

        def one(
            index: jax.Array, is_real: jax.Array, load: Arrays, sums: Arrays, means: Arrays
        ) -> Any:
            weights = self._at(self._finish_weights, self._finish_leaves, index)
            results = program(*weights, *load[: len(cut.loop.last)], *self._inputs(index), seed)
            new = results[len(results) - len(means) :]
            weight = divisor(jax.tree.unflatten(self._structure, new)["loss"].count)
            cotangents = results[len(sums) : -len(means) - 1]
            cotangents += [jnp.zeros_like(load[i]) for i in cut.differentiable[len(cotangents) :]]
            both = jax.tree.leaves(
                combined(*(jax.tree.unflatten(self._structure, x) for x in (means, new)))
            )
            means = [jnp.where(is_real, y, x) for x, y in zip(means, both, strict=True)]
            return [*cotangents, weight], _added(sums, results, weight, is_real), means

        back, sums, means = self._deal(one, number, load, totals["finish"], totals["means"])
        return back, {**totals, "finish": sums, "means": means}

    def start_backward(self, number: jax.Array, load: Arrays, totals: Any) -> Any:
        program = self._start.backward_only()

        def one(index: jax.Array, is_real: jax.Array, load: Arrays, sums: Arrays) -> Arrays:
            weights = self._at(self._start_weights, self._start_leaves, index)
            results = program(*weights, *self._inputs(index), *load[:-1])
            return _added(sums, results, load[-1], is_real)

        return {**totals, "start": self._deal(one, number, load, totals["start"])}

    def means(self, totals: Any) -> dict[str, Any]:
        pairs = zip(totals["means"], self._are_largest, strict=True)
        totals = [x.max(0) if is_largest else x.sum(0) for x, is_largest in pairs]
        return jax.tree.unflatten(self._structure, totals)

    def collect(self, totals: Any, count: jax.Array, gradients: Collector) -> None:
        for segment, leaves, sums in (
            (self._start, self._start_leaves, totals["start"]),
            (self._finish, self._finish_leaves, totals["finish"]),
        ):
            for i, mean in zip(segment.trained, segment.means(sums, count), strict=True):
                with jax.named_scope(f"reduce[{segment.weights[i].path}]"):
                    gradients.add_whole(leaves[i], jax.lax.reduce_sum(mean, (0,)))

    def _deal(self, one: Callable[..., Any], number: jax.Array, *others: PyTree) -> Any:
        """The round's first microbatch is the last stage's, which suits how ticks.py moves them."""
        schedule = self._plan.schedule
        indices = (number + 1) * schedule.stages - 1 - jnp.arange(schedule.stages, dtype=jnp.int32)
        known = jnp.minimum(indices, schedule.microbatches - 1)
        return for_each_stage(one, self._plan.axes.stages)(known, known == indices, *others)

    def _inputs(self, index: jax.Array | int) -> Arrays:
        return jax.tree.leaves(microbatch_inputs(self._whole, index, self._plan))

    def _segment(self, function: Any, leaves: list[int], inputs: list[Any], **ways: Any) -> Segment:
        plan = self._plan
        placements = [on_one_stage(plan.placements[i], plan.axes, one_layer=False) for i in leaves]
        return Segment(plan, placements, function, inputs, **ways)

    def _fetch(self, segment: Segment, leaves: list[int]) -> Arrays:
        """A tied head and its embedding share one copy."""
        found = []
        for i, (leaf, weight) in enumerate(zip(leaves, segment.weights, strict=True)):
            fetch = segment.fetcher(i)
            if (key := (leaf, bool(fetch))) not in self._fetched:
                with jax.named_scope(f"gather[{weight.path}]"):
                    x = weight.axes.constrain(cast(self._plan, self._leaves, leaf), weight.stored)
                self._fetched[key] = fetch(x) if fetch else x
            found.append(self._fetched[key])
        return found

    def _at(self, weights: Arrays, leaves: list[int], index: jax.Array) -> Arrays:
        pairs = zip(leaves, weights, strict=True)
        return [self._history[i][index] if i in self._history else x for i, x in pairs]

    def _advance_state(self) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
        """State outside the layers, like a key's count: at the end, and at each microbatch."""
        state = self._cut.state
        run = functools.partial(self._run_once, *self._cut.part(list(state.values())))

        def step(old: dict[int, jax.Array], index: jax.Array) -> Any:
            return dict(zip(state, run(old, index), strict=True)), old

        first = {i: self._leaves[i] for i in state}
        return jax.lax.scan(step, first, jnp.arange(self._plan.microbatches)) if state else ({}, {})

    def _run_once(self, program: Program, leaves: list[int], state: Any, index: Any) -> Arrays:
        weights = weights_of(self._plan)
        used = [weights[i].gather(state.get(i, self._leaves[i])) for i in leaves]
        return program(*used, *self._inputs(index))


def _added(sums: Arrays, new: Arrays, weight: jax.Array, is_real: jax.Array) -> Arrays:
    return [x + weighted(y, weight, is_real, x.dtype) for x, y in zip(sums, new, strict=False)]
