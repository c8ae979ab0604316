"""`--objective FILE.py:CLASS`, and when a run validates and stops."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jshard
import jshard.trainer
from jshard.models import finetune
from tests.data.samples import write
from tests.released.surface import run
from tests.scripts.runs import TINY, rows

OWN = """
import jshard.models

class Doubled(jshard.models.Objective):
    def loss(self, model, batch, key=None):
        mean = jshard.models.loss(model, batch, key)
        return jshard.Mean(2 * mean.total, mean.count)

class Lossless(jshard.models.Objective):
    pass
"""


@pytest.mark.slow
def test_an_objective_of_ones_own_is_trained_and_validated_first(base):
    write("own.py", OWN)
    write("a.txt", "The quick brown fox. " * 8)
    flags = {"model": base, "data": "a.txt", "batch": 2, "seq": 16, "cpu_devices": 1, "steps": 1}
    summary = finetune(objective="own.py:Doubled", validation_data="a.txt", **flags)
    found = json.loads(run(f"jshard eval --model {base} --data a.txt --seq 16 --batch 4 --json"))
    assert found["targets"] == 169 // 16 * 15
    assert found["perplexity"] == pytest.approx(np.exp(found["loss"]))
    assert summary["initial_validation_loss"] == pytest.approx(2 * found["loss"], abs=1e-4)
    assert summary["validation_loss"] < summary["initial_validation_loss"]


def test_a_class_with_no_loss_is_refused():
    write("own.py", OWN)
    with pytest.raises(jshard.ShardingError, match="with a loss"):
        finetune(objective="own.py:Lossless", **TINY)


def test_patience_counts_from_the_best_validation_across_a_resume():
    params = {"w": jnp.zeros(())}
    plan = jshard.make_plan(params, jshard.make_mesh())

    def train(steps, patience):
        """Each step adds 1 to the weight, which is best at 2."""
        return jshard.trainer.train(
            lambda params, batch: -params["w"] * batch.mean(),
            *(params, optax.sgd(1.0), plan, lambda _: np.ones(8, np.float32)),
            **{"steps": steps, "patience": patience, "out": "run", "tensorboard": False},
            validation=lambda params: abs(params["w"] - 2),
            validate_every=1,
            validate_first=True,
        )

    assert train(3, 3).step == 3
    assert train(20, 3).step == 5
    assert train(20, 3).step == 5
    assert train(20, 4).step == 6
    assert rows(Path("run"))[0]["initial_validation_loss"] == 2
