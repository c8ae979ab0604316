import json
import re

import numpy as np
import pytest

from tests.helpers import ROOT, python
from tests.models.checkpoints import write_checkpoint

SMALL = ("--layers", 1, "--batch", 8, "--seq", 16)


def jshard(*args, optimized=False):
    return python("-m", "jshard", *args, optimized=optimized)


def output(*args, optimized=False):
    result = jshard(*args, "--json", optimized=optimized)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def losses(folder):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    return [row["loss"] for row in rows]


def test_the_default_run_learns_on_eight_simulated_devices():
    result = jshard("train", "--steps", 30, "--seq", 32)
    assert "on 8 simulated CPU devices" in result.stderr
    assert re.search(
        r"step 30/30  loss \d\.\d+  [\d,]+ tokens/s  0:00:00 left  data wait", result.stderr
    )
    first, last = map(float, re.findall(r"\d\.\d+", result.stdout))
    assert last < first - 1.5


@pytest.mark.slow
def test_the_run_does_not_depend_on_the_mesh_and_never_overwrites_another(tmp_path):
    run = ("train", *SMALL, "--steps", 4, "--save-every", 0, "--no-plot", "--out")
    summary = output(*run, tmp_path / "one", "--cpu-devices", 1)
    output(*run, tmp_path / "many", "--mesh", "model=2", "--zero", 1, "--scan", "--microbatches", 2)
    np.testing.assert_allclose(losses(tmp_path / "many"), losses(tmp_path / "one"), atol=1e-4)
    assert summary["loss"] == losses(tmp_path / "one")[3]
    assert "a different dataset (--seed" in jshard(*run, tmp_path / "one", "--seed", 1).stderr
    assert len(losses(tmp_path / "one")) == 4


@pytest.mark.slow
def test_a_folder_is_fine_tuned_with_its_own_tokenizer(tmp_path):
    (tmp_path / "text.txt").write_text("ab c a b " * 100)
    run = ("--data", tmp_path / "text.txt", "--seq", 16, "--steps", 10, "--lr", 0.01)
    run += ("--data-cache", tmp_path / "tokens")
    summary = output(
        "train", "--model", write_checkpoint(tmp_path), "--mesh", "data=4,model=2", *run
    )
    assert summary["loss"] < summary["first_loss"] - 1


def test_plan_for_absent_gpus_with_overrides(tmp_path):
    (tmp_path / "rules.toml").write_text('[rules]\n"lm_head/kernel" = "()"\n"embed/*" = "()"')
    plan = output(
        *("plan", "--model", "llama3-70b", "--hardware", "h100", "--devices", 512),
        *("--mesh", "data=64,model=8", "--rules", tmp_path / "rules.toml"),
        *("--set", "lm_head/kernel=model,None"),
    )
    used = {p["path"]: p["used"] for p in plan["parameters"]}
    assert (used["lm_head/kernel"], used["embed/embedding"]) == ([["model"], []], [[], []])
    assert (plan["compute_dtype"], plan["mesh"]["data"]) == ("bfloat16", 64)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("plan --model lama2-7b", "nearest presets are llama2-7b"),
        ("plan --mesh data=3", "does not fit 8 devices"),
        ("plan --mesh tensor=2", "Cannot read 'tensor=2'"),
        ("plan --mesh data=4 --devices 8", "uses 4 of --devices 8"),
        ("plan --set lm_hed/kernel=None,model", "nearest paths are lm_head/kernel"),
        ("plan --set lm_head/kernel", "must be PATTERN=SPEC"),
        ("plan --hardware v100", "not one of a100"),
        ("train --zero 4", "--zero"),
        ("train --batch 12", "12 % 8 = 4"),
        ("train --model gpt2-tiny --seq 2048", "1024 positions"),
        ("train --model llama3-70b --layers 800 --scan", "more than this machine's memory"),
        ("train --data absent.txt", "Cannot read absent.txt"),
    ],
)
def test_a_mistake_exits_with_2_and_a_message(args, message):
    result = jshard(*args.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_the_readmes_example_runs():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    result = python("-c", example, optimized=True)
    assert "override lm_head/kernel" in result.stdout, result.stderr
    found = [float(x) for x in re.findall(r"^loss (\S+)", result.stdout, re.MULTILINE)]
    assert found[-1] < found[0]


@pytest.mark.hub
@pytest.mark.parametrize(
    "layout",
    [
        "--model HuggingFaceTB/SmolLM2-135M --mesh data=8 --zero 3 --scan",
        "--model distilbert/distilgpt2 --mesh data=4,model=2",
    ],
)
def test_real_checkpoints_are_fine_tuned(tmp_path, layout):
    (tmp_path / "text.txt").write_text((ROOT / "README.md").read_text()[:500])
    run = ("--data", tmp_path / "text.txt", "--cpu-devices", 8, "--seq", 16, "--steps", 5)
    run += ("--batch", 8, "--data-cache", tmp_path / "tokens")
    summary = output("train", *layout.split(), *run, optimized=True)
    assert summary["loss"] < summary["first_loss"] - 0.3 < 7
