"""What the release was asked to do when its files were recorded, and what is asked again now.

Every command runs in a copy of `files/`, on 8 simulated devices.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import jshard
from tests.released.surface import json_fields, run

HERE = Path(__file__).parent
FILES = HERE / "files"
SAVED_STEP, LAST_STEP = 2, 5

_SIZES = "--batch 8 --seq 8 --keep 1 --lr 0.01 --no-tensorboard --no-plot"
RUNS = {
    "full_run": f"--model base {_SIZES} --data text.jsonl --tokenizer bytes --data-cache tokens "
    "--mask-documents --held-out 0.2 --mesh model=2,data=1",
    # Its tokenizer adds a start token, which the release left out of the training data.
    "lora_run": f"--model base {_SIZES} --data text.jsonl --data-cache lora_tokens "
    "--lora-rank 2 --scan --mesh data=2",
}
_JOB = "--model base --batch 8 --seq 8"
JSON_COMMANDS = {
    "plan": f"plan {_JOB} --json",
    "inspect": f"inspect {_JOB} --mesh data=4,model=2 --program forward --compare-tp --json",
    "generate": "generate --model full_run --prompt mesh --max-tokens 4 --json",
    "export": "export --model lora_run --out exported --json",
    "bench --list": "bench --suite gpu --hardware h100 --list --json",
}
SLOW_JSON_COMMANDS = {
    "plan --auto": f"plan {_JOB} --auto --mesh data=8 --zero 3 --confirm --json",
    "measure": "measure",
    "bench": "bench --suite cpu --part fp8 --layers 1 --batch 1 --seq 16 --steps 2 --json",
}
CUDA_JSON_COMMANDS = {"inspect --hardware": f"inspect {_JOB} --hardware h100 --devices 2 --json"}
# The keys of these are data, such as the names of files, flags or packages.
_FREE_KEYS = (".files.", ".flags.", ".versions.")


def command_facts(name, arguments):
    found = json_fields(f"jshard {name}: ", json.loads(run(f"jshard {arguments}")))
    return {fact for fact in found if not any(key in fact for key in _FREE_KEYS)}


def resume(name):
    """The summary of the resumed run, and all of its rows."""
    changes = f"--steps {LAST_STEP} --mesh data=4,model=2"
    summary = run(f"jshard train --config {name}/config.toml {changes} --json")
    lines = Path(name, "metrics.jsonl").read_text().splitlines()
    return json.loads(summary), [json.loads(line) for line in lines]


def training_facts(summary, rows):
    return {*json_fields("jshard train: ", summary), *json_fields("metrics.jsonl", rows)}


def mlp():
    return {
        "up": np.linspace(-1, 1, 16 * 32, dtype="float32").reshape(16, 32),
        "down": np.linspace(1, -2, 32 * 16, dtype="float32").reshape(32, 16),
        "frozen": np.linspace(0, 1, 16, dtype="float32"),
    }


def mlp_loss(params, x):
    return jnp.mean((jax.nn.relu(x @ params["up"]) @ params["down"] - params["frozen"]) ** 2)


def mlp_batch():
    return np.sin(np.arange(16 * 16, dtype="float32")).reshape(16, 16)


def mlp_mesh():
    return jshard.make_mesh(replica=2, data=2, model=2)


def mlp_plan():
    """A plan in which few settings have their defaults."""
    return jshard.make_plan(
        mlp(),
        mlp_mesh(),
        {"up": P(None, "model"), "up:out": P("data", "model"), "unused": P()},
        overrides={"down": P("model", None)},
        zero=2,
        microbatches=2,
        trainable=["up", "down"],
        no_zero=["down"],
        reduce_dtype="float32",
        overlap=False,
        tx=optax.sgd(0.1),
    )


def mlp_losses(plan):
    tx = optax.sgd(0.001)
    state = jshard.init_state(mlp(), tx, plan)
    step, losses = jax.jit(jshard.make_train_step(mlp_loss, tx, plan)), []
    for _ in range(3):
        state, metrics = step(state, jshard.shard_batch(mlp_batch(), plan))
        losses.append(float(metrics["loss"]))
    return losses
