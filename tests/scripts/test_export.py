import json

import numpy as np
import pytest

from tests.helpers import python
from tests.models.checkpoints import write_checkpoint
from tests.models.hub.references import read_by_transformers, written_by_transformers
from tests.models.hub.test_export import bits


def command(*args):
    result = python("-m", "jshard", *args, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_a_checkpoint_goes_through_the_command_unchanged(tmp_path):
    source, out = write_checkpoint(tmp_path), tmp_path / "out"
    layout = ("--processes", 2, "--cpu-devices", 2, "--mesh", "data=2,model=2")
    written = command("export", "--model", source, *layout, "--out", out)
    assert written["files"].keys() >= {"config.json", "model.safetensors", "tokenizer.json"}
    assert bits(out) == bits(source)
    again = python("-m", "jshard", "export", source, "--out", out)
    assert (again.returncode, "is not empty" in again.stderr) == (2, True)


@pytest.mark.hub
@pytest.mark.parametrize(
    "flags",
    [
        ["--tp", "manual"],
        ["--lora-rank", 2, "--lr", 0.05],
        ["--mesh", "stage=2,context=2", "--extend-context", 2**17, "--offload", "optimizer"],
    ],
    ids=["whole", "lora", "stages and a longer context"],
)
def test_a_fine_tuned_run_loses_in_transformers_what_it_did_in_training(tmp_path, flags):
    import torch

    base, run, out = (tmp_path / name for name in ("base", "run", "out"))
    written_by_transformers(base, "qwen3")
    tokens = np.random.default_rng(0).integers(0, 100, 16)
    np.save(tmp_path / "tokens.npy", tokens)  # One sequence, so every batch is the same.
    command(
        *("train", "--model", base, "--data", tmp_path / "tokens.npy", "--seq", 16, "--out", run),
        *("--mesh", "data=2,model=2", "--cpu-devices", 4, "--scan", "--lr", 0.01, "--steps", 4),
        *("--save-every", 3, "--no-plot", "--no-tensorboard", *flags),
    )
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    base.rename(tmp_path / "moved")
    command("export", run, "--step", 3, "--base", tmp_path / "moved", "--out", out)
    batch = torch.tensor(tokens[None])
    loss = read_by_transformers(out)(batch, labels=batch).loss.item()
    assert loss == pytest.approx(rows[3]["loss"], abs=1e-4)
    assert loss < rows[0]["loss"] - 0.05
