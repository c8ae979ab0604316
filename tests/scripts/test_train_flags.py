import dataclasses
import re
import shlex

import jax
import numpy as np
import pytest
import typer

import jshard
from jshard.models.finetuning import config_file
from jshard.models.finetuning.config_file import ConfigFile, flags_as_table, format_config
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.optimizers import RATE_FACTORS, make_optimizer, make_schedule
from jshard.models.finetuning.parsing import NoEmptyPaths, with_flags
from jshard.models.finetuning.recipe import make_recipe, preset_or_checkpoint
from jshard.models.finetuning.train_flags import TrainFlags
from jshard.scripts import main
from jshard.scripts.launcher import launch
from jshard.scripts.launching import HostFlags
from jshard.trainer.ranks import Rank, find_rank
from jshard.utils.defaults import is_given
from jshard.utils.trees import leaves_with_paths
from tests.helpers import ROOT


def parse(*args):
    found, app = [], typer.Typer(add_completion=False)

    def command(flags: JobFlags, run: TrainFlags, config: ConfigFile = None):
        found.extend([flags, run])

    app.command(cls=NoEmptyPaths)(with_flags(command))
    app(list(map(str, args)), standalone_mode=False)
    return found


CONFIG = """model = "gpt2"
lr = 3e-4
save_every = 5
out = "läuft"
data = "a b/*.jsonl"
no-overlap = true
mesh = { data = 4, model = 2 }

[set]
"lm_head/kernel" = "None,model"
"""


@pytest.mark.parametrize("text", [CONFIG, "\ufeff\n" + CONFIG.replace("\n", "\r\n\r\n")])
def test_a_file_means_what_its_flags_do_and_the_command_line_wins(tmp_path, text):
    (tmp_path / "a.toml").write_bytes(text.encode())
    assert parse("--lr", 0.1, "--config", tmp_path / "a.toml") == parse(
        *("--model", "gpt2", "--lr", 0.1, "--save-every", 5, "--out", "läuft", "--no-overlap"),
        *("--data", "a b/*.jsonl", "--mesh", "data=4,model=2"),
        *("--set", "lm_head/kernel=None,model"),
    )


def test_saved_flags_come_back_the_same(tmp_path):
    flags = parse("--scan", "--set", 'a"\\=()', "--data", "/é\n/*", "--out", "/x", "--clip", 1e-9)
    (tmp_path / "a.toml").write_text(format_config(flags_as_table(*flags)), encoding="utf-8")
    assert parse("--config", tmp_path / "a.toml") == flags
    assert not is_given(parse("--config", tmp_path / "a.toml")[0].mesh)  # --auto may still choose


def test_a_config_of_each_version_is_read():
    flags, run = parse("--config", ROOT / f"tests/fixtures/run_v{config_file.VERSION}/config.toml")
    assert (flags.layers, run.steps, run.held_out, flags.mask_documents) == (1, 8, 0.01, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stepz = 3", "'stepz' is not a flag. The nearest are steps"),
        ("steps = 1.5", "steps: .*integer"),
        ("zero = 4", "zero: .*3"),
        ("steps = [1]", "steps must be a string"),
        ("lr = 1\nlearning-rate = 2", "already set"),
        ("\nmodel = gpt2", "line 2"),
        ("version = 2", "version 2"),
        ('out = ""', "--out is empty"),
        ('data = ["a", " "]', "--data is empty"),
        pytest.param("a = " + "[" * 10**5, "deep", id="arrays"),
        pytest.param("a." * 10**5 + "a = 1", "deep", id="keys"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(jshard.ShardingError, match=rf"a\.toml: .*{message}"):
        parse("--config", tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--save-every 5", "needs --out"),
        ("--validate-every 5", "needs --held-out"),
        ("--held-out 0.1 --validation-data a", "not both"),
        ("--clip inf", "finite"),
        ("--lr 0", "positive"),
    ],
)
def test_flags_that_cannot_work_are_refused(args, message):
    with pytest.raises(jshard.ShardingError, match=message):
        parse(*shlex.split(args))


@pytest.mark.parametrize(
    "args",
    [
        "train --out=",
        "train --data-cache ''",
        "train --data a --data ' '",
        "train --model ''",
        "generate --adapter ''",
        "export --out ''",
        "bench --out ''",
        "check --folder ''",
    ],
)
def test_the_command_does_not_take_an_empty_path_for_the_working_folder(
    args, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    flag = re.findall(r"--[\w-]+", args)[-1]
    with pytest.raises(jshard.ShardingError, match=f"{flag} is empty"):
        main.app(shlex.split(args), standalone_mode=False)


def test_an_empty_name_still_means_the_default():
    assert not parse("--tokenizer", "", "--compile-cache=")[1].tokenizer


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("cosine", [0.2, 1, 0.868198, 0.55, 0.1]),
        ("linear", [0.2, 1, 0.775, 0.55, 0.1]),
        ("wsd", [0.2, 1, 1, 1, 0.1]),
        ("constant", [0.2, 1, 1, 1, 1]),
    ],
)
def test_schedules(kind, expected):
    rates = jax.jit(make_schedule(1.0, 45, kind, warmup=4))(np.array([0, 4, 14, 24, 44]))
    np.testing.assert_allclose(rates, expected, rtol=1e-5)


@pytest.mark.parametrize("kind", [kind for kind in RATE_FACTORS if kind != "muon"])
def test_each_optimizer_descends_and_decays_only_matrices(kind):
    ones = np.ones((2, 2), np.float32)  # as a stack of two norms or biases is
    params = {"w": {"kernel": ones, "bias": ones}, "norm": {"scale": ones}, "moved": ones}
    gradients = {**jax.tree.map(np.zeros_like, params), "moved": ones}
    tx = make_optimizer(lambda _: 0.5, 1, kind, weight_decay=0.2)
    updates, _ = jax.jit(lambda: tx.update(gradients, tx.init(params), params))()
    found = {path: float(x[0, 0]) for path, x in leaves_with_paths(updates)}
    assert found.pop("moved") < -0.2
    assert found == {"w/kernel": pytest.approx(-0.1), "w/bias": 0, "norm/scale": 0}


def slurm(tasks, local_id, visible, **more):
    step = {"NTASKS": 12, "PROCID": 9, "NODEID": 2, "STEP_NODELIST": "n[1-3]", "LOCALID": local_id}
    env = {f"SLURM_{k}": str(v) for k, v in {**step, "STEP_TASKS_PER_NODE": tasks, **more}.items()}
    return {**env, "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(visible)))}


def open_mpi(**more):
    ranks = {"SIZE": "4", "RANK": "3", "LOCAL_SIZE": "2", "LOCAL_RANK": "1"}
    env = {f"OMPI_COMM_WORLD_{name}": value for name, value in ranks.items()}
    return {**slurm("1(x3)", 0, 4), **env, "JAX_COORDINATOR_PORT": "7", **more}


UNDER_SLURM = Rank(12, 9, None, "slurm")


@pytest.mark.parametrize(
    ("env", "place"),
    [
        ({}, None),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, None),  # a batch script, with no srun
        (slurm("1(x3)", 0, 8), UNDER_SLURM),
        (slurm("2(x2),8", 5, 8), dataclasses.replace(UNDER_SLURM, gpus=(5,))),
        (slurm("8,2(x2)", 1, 8), dataclasses.replace(UNDER_SLURM, gpus=(4, 5, 6, 7))),
        (slurm("2(x3)", 1, 4, GPUS_ON_NODE=8), UNDER_SLURM),  # --gpus-per-task
        (open_mpi(OMPI_MCA_orte_hnp_uri="1.0;tcp://n1:9"), Rank(4, 3, None, "ompi", (2, 3))),
        (open_mpi(PMIX_NAMESPACE="prterun-gpu-01-4242@1"), Rank(4, 3, "gpu-01:7", gpus=(2, 3))),
    ],
)
def test_a_process_finds_its_place_and_its_gpus_with_no_flags(env, place):
    assert find_rank(env) == place


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (HostFlags(2, "host", 0), {}, "must be HOST:PORT"),
        (HostFlags(2, "host:1", 2), {}, "below 2"),
        (HostFlags(2, "host:1"), {}, "needs --processes and --process-id"),
        (HostFlags(process_id=0), {}, "needs --processes and --coordinator"),
        (HostFlags(2), slurm("4(x3)", 0, 8), "12 were started"),
        (HostFlags(), open_mpi(), "Give --coordinator"),
    ],
)
def test_a_place_that_cannot_be_is_refused(flags, env, message):
    with pytest.raises(jshard.ShardingError, match=message):
        find_rank(env, flags.processes, flags.coordinator, flags.process_id)


def test_the_launcher_refuses_more_processes_than_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    with pytest.raises(jshard.ShardingError, match="2 processes cannot share 1 GPUs"):
        launch([], 2, simulated=False)


def test_the_seed_and_the_weight_decay_act_on_lora():
    def adapters(seed):
        flags = JobFlags(layers=1, lora_rank=2)
        recipe = make_recipe(flags, "float32", preset_or_checkpoint(flags), seed=seed)
        return {"q": {"lora": {"a": jax.jit(recipe.create)().layers[0].attn.q.lora.a[...]}}}

    params, tx = adapters(0), make_optimizer(lambda _: 0.5, 1, "sgd", weight_decay=0.2)
    updates, _ = tx.update(jax.tree.map(np.zeros_like, params), tx.init(params), params)
    [first], [update], [other] = map(jax.tree.leaves, (params, updates, adapters(1)))
    np.testing.assert_allclose(update, -0.1 * first, rtol=1e-6)
    assert not np.allclose(first, other)


@pytest.mark.parametrize(
    "flags",
    ["--keep 5", "--validation-sequences 8", "--decay-to 0 --schedule constant", "--shortlist 1"],
)
def test_a_flag_with_nothing_to_do_is_refused(flags):
    with pytest.raises(jshard.ShardingError, match=flags.split()[0]):
        main.app(["train", *flags.split()], standalone_mode=False)
