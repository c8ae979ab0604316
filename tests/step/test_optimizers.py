import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jshard
from tests.helpers import assert_matches_plain_run, mlp, mlp_loss, regression_batches, share


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


OPTIMIZERS = {
    "clipped_scheduled_masked": optax.chain(
        optax.clip_by_global_norm(0.01),
        optax.adamw(optax.linear_schedule(1e-3, 1e-2, 3), weight_decay=0.5, mask=matrices),
    ),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=8),
    "sm3": optax.sm3(1e-2),
    "lamb": optax.lamb(1e-2),
    "novograd": optax.novograd(1e-2),
    "muon": optax.contrib.muon(1e-2),
    "multi_steps": optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 2),
    "injected": optax.inject_hyperparams(optax.sgd)(learning_rate=0.1, momentum=0.9),
    "if_finite": optax.apply_if_finite(optax.adam(1e-3), 3),
    "flattened": optax.flatten(optax.adam(1e-3)),
    "schedule_free": optax.contrib.schedule_free_sgd(0.1),
    "noisy": optax.chain(optax.add_noise(1e-4, 0.5, key=0), optax.sgd(0.1)),
    "plateau": optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1)),
    "sam": optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)),
    "opaque_sam": optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True),
    "sophia": optax.contrib.sophia(1e-3),
    "lbfgs": optax.lbfgs(memory_size=3, linesearch=optax.scale_by_backtracking_linesearch(4)),
}
NEEDS = {
    "plateau": ["value"],
    "lbfgs": ["value", "grad", "value_fn"],
    "opaque_sam": ["grad_fn"],
    "sophia": ["obj_fn"],
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_gives_the_one_device_result(name):
    params, tx = mlp(depth=2), OPTIMIZERS[name]
    plan = jshard.make_plan(params, jshard.make_mesh(data=4, model=2), {"**/w": P(None, "model")})
    state = assert_matches_plain_run(
        mlp_loss, params, tx, regression_batches(), plan, needs=NEEDS.get(name, ())
    )
    assert all(share(x) >= 4 for x in jax.tree.leaves(state.opt_state) if x.size >= 32)


def test_a_frozen_partition_stays_unchanged_and_the_rest_is_sharded():
    params, labels = mlp(depth=2), {"layers": ["frozen", "trained"]}
    tx = optax.partition({"frozen": optax.set_to_zero(), "trained": optax.adamw(1e-3)}, labels)
    plan = jshard.make_plan(params, jshard.make_mesh(data=8), zero=1)
    state = assert_matches_plain_run(mlp_loss, params, tx, regression_batches(), plan)
    np.testing.assert_array_equal(state.params["layers"][0]["w"], params["layers"][0]["w"])
    assert [share(x) for x in jax.tree.leaves(state.opt_state) if x.ndim] == [8] * 4


def test_an_optimizers_own_error_comes_through():
    tx = optax.stateless(lambda gradients, _: int("no number"))
    plan = jshard.make_plan(mlp(), jshard.make_mesh())
    with pytest.raises(ValueError, match="no number"):
        assert_matches_plain_run(mlp_loss, mlp(), tx, regression_batches(1), plan)


def test_a_fault_is_not_hidden_by_the_try_that_lacked_an_argument():
    def update(gradients, state, params, *, value, **_):
        raise ValueError("the real fault")

    tx = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    plan = jshard.make_plan(mlp(), jshard.make_mesh())
    with pytest.raises(ValueError, match=r"^the real fault"):
        assert_matches_plain_run(mlp_loss, mlp(), tx, regression_batches(1), plan)
