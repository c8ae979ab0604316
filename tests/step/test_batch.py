import concurrent.futures
import json
import socket

import numpy as np
import optax
import pytest

import jshard
from tests.helpers import mlp, mlp_loss, plain_run, python, regression_batches


def test_rows_are_split_over_replica_and_data():
    plan = jshard.make_plan(mlp(), jshard.make_mesh(replica=2, data=2, model=2))
    for local in (False, True):
        x, extra = jshard.shard_batch((np.ones((8, 3)), {"t": 0.5}), plan, local=local)
        assert x.addressable_shards[0].data.shape == (2, 3)
        assert extra["t"].sharding.is_fully_replicated


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (
            {"x": np.ones((12, 2))},
            r"x of shape \(12, 2\).*microbatches=2: 12 % 16 = 12.*such as 16",
        ),
        ({"x": np.ones((0, 2))}, "has 0 rows"),
        ({"x": np.ones(16), "y": np.ones(32)}, r"differ in their number of rows: x \(16,\), y"),
    ],
)
def test_a_batch_that_does_not_divide_is_refused(batch, message):
    plan, tx = jshard.make_plan(mlp(), jshard.make_mesh(data=8), microbatches=2), optax.sgd(0.1)
    with pytest.raises(jshard.ShardingError, match=message):
        jshard.shard_batch(batch, plan)
    with pytest.raises(jshard.ShardingError, match=message):
        jshard.make_train_step(mlp_loss, tx, plan)(jshard.abstract_state(mlp(), tx, plan), batch)


WORKER = """
import json, sys, jax, optax, jshard
from jshard.step.batch import needed_rows, shard_needed_rows
from tests.helpers import mlp, mlp_loss, regression_batches
port, me = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 4)
jax.distributed.initialize(
    f"127.0.0.1:{port}", 2, me, cluster_detection_method="deactivate",
    coordinator_bind_address=f"127.0.0.1:{port}",
)
found, tx = [], optax.sgd(0.1)
for sizes in ({"data": 8}, {"model": 8}):
    plan = jshard.make_plan(mlp(), jshard.make_mesh(**sizes), {"**/w": jax.P(None, "model")})
    state = jshard.init_state(mlp(), tx, plan)
    step = jax.jit(jshard.make_train_step(mlp_loss, tx, plan), donate_argnums=0)
    for batch, local in zip(regression_batches(), (True, False, True)):
        rows = jax.tree.map(lambda x: x[16 * me : 16 * me + 16], batch) if local else batch
        rows = jshard.shard_batch(rows, plan, local=local)
        state, metrics = step(state, rows)
        found.append([rows["x"].shape[0], float(metrics["loss"])])
    mine = needed_rows(32, plan)
    assert mine == list(range(16 * me, 16 * me + 16) if "data" in sizes else range(32))
    whole = shard_needed_rows(batch["x"][mine], 32, plan)
    assert all((shard.data == batch["x"][shard.index]).all() for shard in whole.addressable_shards)
print(json.dumps(found))
"""


@pytest.mark.slow
def test_two_processes_use_each_row_exactly_once():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda i: python("-c", WORKER, port, i), range(2)))
    losses, _ = plain_run(mlp_loss, mlp(), optax.sgd(0.1), regression_batches())
    for result in results:
        assert result.returncode == 0, result.stderr
        found = json.loads(result.stdout.splitlines()[-1])
        np.testing.assert_allclose(found, [[32, loss] for loss in losses * 2], atol=1e-5)
