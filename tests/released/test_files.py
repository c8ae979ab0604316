"""What commit 2a6b28d stored opens whole, and means what it meant.

The tests of each format open further files, in tests/fixtures. The hardware profile is there.
"""

import hashlib
import json
import os

import jax
import numpy as np
import optax
import pytest

import jshard
from jshard.checkpoints import load
from tests.released import cases
from tests.released.surface import run


def assert_holds(found, saved, path=""):
    """Every saved value is there, beside any that have been added since."""
    if isinstance(saved, dict):
        for key in saved.keys() - {"version"}:
            assert key in found, f"{path}.{key}"
            assert_holds(found[key], saved[key], f"{path}.{key}")
    elif isinstance(saved, list):
        for i, pair in enumerate(zip(found, saved, strict=True)):
            assert_holds(*pair, f"{path}[{i}]")
    else:
        assert found == saved, path


@pytest.mark.parametrize("name", ["plan.json", "solved_plan.json"])
def test_a_plan_opens_whole_and_trains_as_it_did(expected, name):
    text = (cases.FILES / name).read_text()
    plan = jshard.plan_from_json(text, cases.mlp(), cases.mlp_mesh())
    assert_holds(json.loads(plan.to_json()), json.loads(text))
    np.testing.assert_allclose(cases.mlp_losses(plan), expected[name], rtol=1e-5)


def test_a_rules_file_gives_the_plan_that_it_gave(expected, files):
    found = json.loads(run("jshard plan --model base --rules rules.toml --json"))
    saved = expected["rules.toml"]
    assert_holds(found, {key: saved[key] for key in saved.keys() - {"notes"}})


def test_a_runs_checkpoint_opens_from_python(files):
    def init():
        return jshard.models.load("base")

    plan = jshard.make_plan(init, jshard.make_mesh(data=8))
    like = jshard.abstract_state(init, optax.sgd(0.1), plan).replace(opt_state=None)
    restored = load("full_run/checkpoints", like)
    assert restored.step == int(restored.state.step) == cases.SAVED_STEP
    pairs = zip(jax.tree.leaves(restored.state.params), jax.tree.leaves(init()), strict=True)
    assert all(0 < np.abs(np.asarray(x) - np.asarray(y)).max() < 0.03 for x, y in pairs)


def _rename_cache_entry(files, tokenized_with):
    """Give the entry the name and the date that the release would have given it in this folder."""
    text, cache = files / "text.jsonl", files / "tokens"
    status = text.stat()
    file = [str(text.resolve()), "jsonl", status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    key = hashlib.sha256(json.dumps([1, 256, tokenized_with, file]).encode()).hexdigest()
    _, modified = json.loads((cache / "entry.json").read_text())["stamp"]
    os.utime(cache / "entry.tokens", ns=(modified, modified))
    for path in list(cache.iterdir()):
        path.rename(path.with_stem(key))


def _stored_tokens(files):
    return {path.name: path.stat().st_mtime_ns for path in files.glob("tokens/*.tokens")}


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_run_resumes_to_the_losses_that_the_release_gave(released, expected, files, name):
    _rename_cache_entry(files, expected["tokenized_with"])
    cached, first_rows = _stored_tokens(files), (files / name / "metrics.jsonl").read_text()
    summary, rows = cases.resume(name)

    assert rows[: cases.SAVED_STEP] == [json.loads(line) for line in first_rows.splitlines()]
    for row, saved in zip(rows, expected[name], strict=True):
        for key in saved.keys() & {"loss", "gradient_norm", "learning_rate", "validation_loss"}:
            assert row[key] == pytest.approx(saved[key], rel=2e-5), (row["step"], key)
    assert released[name] - cases.training_facts(summary, rows) == set()
    assert _stored_tokens(files) == cached, "The release's token cache was not used."


def test_a_run_on_chats_resumes_on_the_tokens_that_it_began_with(files):
    """Commit 165be59 made it. That left two of its columns unread, and trained whole tables."""
    saved = json.loads((cases.HERE / "expected_chat_run.json").read_text())
    _, rows = cases.resume("chat_run")
    assert [x["loss"] for x in rows] == pytest.approx([x["loss"] for x in saved], rel=2e-5)
