"""The integer program against exhaustive search, and what it does when time or memory is short."""

import dataclasses
import itertools
import math
import re
import time

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jshard
from jshard.solver.ilp import optimum
from jshard.solver.ilp.problem import Problem
from jshard.solver.ilp.program import IntegerProgram, Solution
from jshard.solver.solve import make_request
from tests.helpers import dense_layer
from tests.solver.cases import KEEP_ROLES, SLOW_CHIP, mesh, mlp_loss, mlp_shapes, shape, split_dims

STEPS = {
    "matmul": lambda x, w: x @ w,
    "activation": lambda x, w: jnp.tanh(x @ w),
    "branches": lambda x, w: x @ w + jnp.sin(x) @ w,
    "transposed": lambda x, w: (w.T @ x.T).T,
    "centred": lambda x, w: (x - x.mean(-1, keepdims=True)) @ w,
}
SIZES = st.sampled_from([4, 6, 16, 64, 512])


def problem_of(loss_fn, params, batch, on, hardware=SLOW_CHIP, **options):
    request = make_request(loss_fn, params, batch, on, hardware, **options)
    return Problem(request.trace(request.plan()), request.plan(), hardware)


def search_exhaustively(problem, allowed, limit):
    choices = (c for c in itertools.product(*allowed) if problem.memory.peak(c)[0] <= limit)
    return min((problem.seconds(c, with_penalty=True) for c in choices), default=math.inf)


@settings(max_examples=15)
@given(
    steps=st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=2),
    widths=st.lists(SIZES, min_size=3, max_size=3),
    sizes=st.sampled_from([{"data": 2, "model": 4}, {"model": 2}, {"data": 2, "model": 2, "x": 2}]),
    flops=st.sampled_from([1e8, 1e10, 1e13]),
    microbatches=st.integers(1, 2),
    zero=st.integers(0, 3),
    random=st.randoms(use_true_random=False),
)
def test_the_result_equals_exhaustive_search(
    steps, widths, sizes, flops, microbatches, zero, random
):
    def loss(params, x):
        for step, w in zip(steps, params, strict=True):
            x = STEPS[step](x, w)
        return jnp.sum(x)

    params = [shape(*widths[i : i + 2]) for i in range(len(steps))]
    hardware = dataclasses.replace(SLOW_CHIP, matmul_flops=flops, gpus_per_host=4)
    options = {"zero": zero, "microbatches": microbatches}
    problem = problem_of(loss, params, shape(32, widths[0]), mesh(**sizes), hardware, **options)

    # All the ways of changing as many nodes of the optimum as can be listed, under some limit.
    best = optimum.find_optimum(problem, 2**60, time.monotonic() + 60)
    allowed, count = [[option] for option in best.choice], 1
    for owner in random.sample(range(len(allowed)), len(allowed)):
        if count * len(problem.options[owner]) <= 500:
            allowed[owner] = range(len(problem.options[owner]))
            count *= len(allowed[owner])
    assert best.objective == pytest.approx(
        search_exhaustively(problem, allowed, math.inf), rel=1e-5
    )

    limit = problem.memory.peak([random.choice(options) for options in allowed])[0]
    expected = search_exhaustively(problem, allowed, limit)
    if expected < math.inf:
        worst = best._replace(fits=False, peak=2**60)
        found = optimum._improve(problem, allowed, worst, limit, time.monotonic() + 60)
        assert (found.fits, found.objective) == (True, pytest.approx(expected, rel=1e-5))


@settings(max_examples=8)
@given(SIZES, SIZES, st.sampled_from([1e8, 1e10, 1e13]), st.sampled_from([0.2, 0.6, 1]))
def test_a_whole_small_graph_equals_exhaustive_search(inputs, outputs, flops, share):
    hardware = dataclasses.replace(SLOW_CHIP, matmul_flops=flops)
    arguments = shape(inputs, outputs), shape(8, inputs), mesh(data=2, model=2), hardware
    problem = problem_of(lambda w, x: jnp.sum(x @ w), *arguments)
    everything = [range(len(options)) for options in problem.options]
    peaks = [problem.memory.peak(choice)[0] for choice in itertools.product(*everything)]
    limit = int(max(peaks) * share)
    found = optimum.find_optimum(problem, limit, time.monotonic() + 60)
    if min(peaks) > limit:
        assert (found.fits, found.peak) == (False, min(peaks))
    else:
        expected = search_exhaustively(problem, everything, limit)
        assert (found.fits, found.objective) == (True, pytest.approx(expected, rel=1e-5))


def solve_mlp(on=None, rows=2046, **options):
    on = on or mesh(data=2, model=4)
    return jshard.solve(mlp_loss, mlp_shapes(), shape(rows, 1024), on, **options)


def test_with_no_time_it_gives_a_plan_and_its_gap():
    hurried, best = solve_mlp(time_limit=0), solve_mlp()
    assert best.prediction.gap == 0
    assert best.prediction.step_ms >= hurried.prediction.step_ms * (1 - hurried.prediction.gap)
    assert hurried.prediction.step_ms > best.prediction.step_ms
    assert "Stopped at the time limit" in str(hurried)


def test_an_unfinished_search_keeps_its_best_plan_and_bound(monkeypatch):
    fastest = IntegerProgram.fastest

    def unfinished(*args):
        answer = fastest(*args)
        return Solution(answer.choice, answer.bound * 0.9)

    monkeypatch.setattr(IntegerProgram, "fastest", unfinished)
    plan = solve_mlp()
    assert (plan.prediction.gap, split_dims(plan)) == (pytest.approx(0.1), {"up": 1, "down": 0})


def test_axis_by_axis_reaches_the_joint_optimum_here_and_says_it_is_unproven(monkeypatch):
    on = mesh(data=2, model=2, context=2)
    joint = solve_mlp(on)
    monkeypatch.setattr(optimum, "MAX_VARIABLES", 0)
    by_axis = solve_mlp(on)
    assert (joint.prediction.gap, by_axis.prediction.gap) == (0, None)
    assert by_axis.prediction.step_ms == pytest.approx(joint.prediction.step_ms)


def test_the_least_memory_that_is_named_fits_and_a_byte_less_does_not():
    with pytest.raises(jshard.ShardingError, match=r"(?s)No plan fits.*use zero=3") as error:
        solve_mlp(memory=2**20, zero=0)
    least = int(re.search(r"memory=(\d+)", str(error.value))[1])
    assert solve_mlp(memory=least, zero=0).prediction.peak_bytes == least
    with pytest.raises(jshard.ShardingError, match=f"memory={least}"):
        solve_mlp(memory=least - 1, zero=0)


def test_memory_counts_weights_gradients_state_and_activations():
    weights = 2 * 1024 * 8192 * 4
    options = {"zero": 0, "microbatches": 2, "tx": optax.sgd(0.1, momentum=0.9)}
    held = dict(solve_mlp(mesh(data=1), **options).prediction.memory)
    assert [held[kind] for kind in ("weights", "optimizer_state", "gradients")] == [weights] * 3
    assert held["activations"] >= 1023 * 8192 * 4


def test_a_tight_limit_splits_what_a_loose_one_replicates():
    slow_links = dataclasses.replace(jshard.HARDWARE["h100"], host_bandwidth=1e8)
    rows = 32_766  # Their sums then cost more than it does to keep replicas equal.
    loose = solve_mlp(mesh(model=4), rows, hardware=slow_links)
    limit = loose.prediction.peak_bytes // 2
    tight = solve_mlp(mesh(model=4), rows, hardware=slow_links, memory=limit)
    assert set(split_dims(loose).values()) == {None}
    assert None not in split_dims(tight).values()
    assert tight.prediction.peak_bytes <= limit


def test_the_overrides_that_conflict_with_the_limit_are_named():
    limit = solve_mlp().prediction.peak_bytes * 1.1
    with pytest.raises(
        jshard.ShardingError, match=r"conflict with the limit.*them: up = P\(\)\.\n"
    ):
        solve_mlp(memory=limit, overrides={"down": P("model", None), "up": P()})


def layered(depth, width=256):
    return {"layers": [{"w": shape(width, width), "b": shape(width)} for _ in range(depth)]}


def layered_loss(params, x):
    def block(layer, x):
        return dense_layer(layer, dense_layer(layer, dense_layer(layer, x)))

    return jnp.mean(jshard.run_layers(block, params["layers"], x))


def test_it_recomputes_when_memory_is_short_and_records_that():
    arguments = layered_loss, layered(6), shape(8192, 256), mesh(data=2)
    loose = jshard.solve(*arguments)
    tight = jshard.solve(*arguments, memory=loose.prediction.peak_bytes * 0.7)
    assert (loose.remat, tight.remat) == (None, "attention")
    assert tight.prediction.step_ms > loose.prediction.step_ms
    with pytest.raises(jshard.ShardingError, match="leave remat to the solver"):
        jshard.solve(*arguments, memory=loose.prediction.peak_bytes * 0.7, remat="none")


def test_repeated_layers_are_solved_once():
    def loss(params, x):
        for layer in params["blocks"]:
            x += jax.nn.relu(x @ layer["up"]) @ layer["down"]
        return jnp.mean(x**2)

    def choices(depth):
        params = {"blocks": [mlp_shapes(64, 256)] * depth}
        return len(problem_of(loss, params, shape(8, 64), mesh(data=2, model=4)).options)

    assert choices(4) == choices(24)


@pytest.mark.parametrize("depth", [4, 20])
def test_a_chain_of_like_matrices_alternates_columns_and_rows(depth):
    def loss(params, x):
        for w in params:
            x = jax.nn.relu(x @ w)
        return jnp.mean(x)

    params, on = [shape(8192, 8192)] * depth, mesh(data=2, model=4)
    dims = list(
        split_dims(jshard.solve(loss, params, shape(64, 8192), on, overrides=KEEP_ROLES)).values()
    )
    assert dims[:4] == [1, 0, 1, 0]
