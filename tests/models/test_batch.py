import jax
import numpy as np
import optax
import pytest

import jshard
from jshard.models import create, load, loss, rules
from tests.helpers import assert_matches_plain_run
from tests.models.hub.references import written_by_transformers

TOKENS = np.random.default_rng(0).integers(0, 100, (4, 10))
COLUMN, LENGTH = np.arange(10), np.array([[10], [7], [4], [2]])
RIGHT, LEFT = COLUMN < LENGTH, COLUMN >= 10 - LENGTH
HOLES = RIGHT & (COLUMN != 2)
PACKED = np.where(RIGHT, COLUMN, COLUMN - LENGTH)


def labels(is_target):
    return np.where(is_target, TOKENS, -100)


def followed(is_real):
    return is_real & np.roll(is_real, 1, axis=1)


@pytest.fixture(scope="module")
def model():
    return jax.jit(lambda: create("llama-tiny", layers=1))()


@pytest.mark.hub
@pytest.mark.parametrize("case", ["mistral", "gpt2"])
def test_the_loss_is_that_of_transformers(tmp_path, case):
    import torch

    reference, model = written_by_transformers(tmp_path, case), load(tmp_path)
    counted = np.maximum(LEFT.cumsum(1) - 1, 0)
    for given in [
        {"labels": np.where(COLUMN % 3, TOKENS[::-1], -100)},
        {"attention_mask": RIGHT, "labels": labels(COLUMN <= LENGTH)},
        {"attention_mask": RIGHT},
        {"attention_mask": LEFT},
        {"attention_mask": HOLES},
        {"attention_mask": LEFT, "position_ids": counted},
        {"attention_mask": RIGHT, "position_ids": 2 * COLUMN[None]},
        {"position_ids": PACKED, "labels": TOKENS},
    ]:
        batch = {"input_ids": TOKENS, **given}
        theirs = (
            batch
            if "labels" in given
            else {**batch, "labels": labels(followed(given["attention_mask"]))}
        )
        tensors = {name: torch.tensor(x).long() for name, x in theirs.items()}
        expected = reference(**tensors, use_cache=False).loss.item()
        assert float(jax.jit(loss)(model, batch)) == pytest.approx(expected, abs=1e-5), given


def test_padding_on_either_side_changes_nothing(model):
    expected = jax.jit(loss)(model, {"tokens": TOKENS, "mask": RIGHT})
    moved = np.stack([np.roll(row, -n) for row, [n] in zip(TOKENS, LENGTH, strict=True)])
    for tokens, is_real in ((TOKENS, RIGHT), (moved, LEFT)):
        batch = {"tokens": np.where(is_real, tokens, -1), "attention_mask": is_real}
        found = jax.jit(loss)(model, batch)
        assert (float(found), found.count) == (pytest.approx(float(expected), abs=1e-5), 19)


@pytest.mark.slow
def test_positions_of_each_row_train_sharded_as_on_one_device(model):
    plan = jshard.make_plan(model, jshard.make_mesh(data=2, model=4), rules(model))
    batch = {"input_ids": TOKENS, "position_ids": PACKED, "labels": labels(PACKED > 0)}
    assert_matches_plain_run(loss, model, optax.sgd(0.1), [batch] * 2, plan)


def test_labels_on_padding_never_give_a_number(model):
    batch = {"input_ids": TOKENS, "attention_mask": RIGHT, "labels": TOKENS}
    with pytest.raises(jshard.ShardingError, match="Set those to -100"):
        loss(model, batch)
    assert np.isnan(float(jax.jit(loss)(model, batch)))


@pytest.mark.parametrize("own", [{"reward": np.ones(4)}, {"labels": np.arange(4)}])
def test_a_key_that_is_not_read_is_named(model, own):
    with pytest.warns(
        jshard.ShardingWarning, match=f"does not read the batch's '{next(iter(own))}'"
    ):
        jax.eval_shape(loss, model, {"tokens": TOKENS, **own})
    with pytest.raises(jshard.ShardingError, match=next(iter(own))):
        jax.eval_shape(loss, model, {"input_ids": TOKENS, **own})
