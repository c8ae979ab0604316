"""The compiled GPU program of every feature passes the audit, on both versions of jax."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import jshard
import jshard.models
from jshard.hardware import runtime
from jshard.hardware.compile_only import absent_gpu_options
from jshard.nn.self_attention import tiles as attention_tiles
from jshard.scripts.commands.tp_paths import inspect_inference
from jshard.step.xla_options import jit_step
from tests.audit.machine import Audit, fp8_accumulations
from tests.inspection.gpus import h100s, job

pytestmark = [pytest.mark.cuda, pytest.mark.each_jax]

SIZES = {"layers": 3, "width": 256, "heads": 4, "kv_heads": 2, "head_dim": 64, "mlp_width": 512}


@dataclasses.dataclass
class Feature:
    mesh: dict
    plan: dict = dataclasses.field(default_factory=dict)
    model: dict = dataclasses.field(default_factory=dict)
    preset: str = "llama-tiny"
    has: tuple = ()  # what the audit must have met
    is_bare: bool = False  # jitted by a user, with no options
    is_packed: bool = False
    is_manual: bool = False

    def compiled(self):
        options = {**SIZES, "scan": True, **self.model}
        create = functools.partial(jshard.models.create, self.preset, **options)
        rules, settings = jshard.models.rules(self.preset), {"compute_dtype": "bfloat16"}
        plan = jshard.make_plan(create, h100s(**self.mesh), rules, **settings | self.plan)
        tx = optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1, momentum=0.9))
        loss = jshard.manual.by_hand(jshard.models.loss) if self.is_manual else jshard.models.loss
        step = jshard.make_train_step(loss, tx, plan)
        step = jax.jit(step, donate_argnums=0) if self.is_bare else jit_step(step, plan)
        tokens = jax.ShapeDtypeStruct((8, 256), jnp.int32)
        batch = dict.fromkeys(["tokens", "segments"][: 1 + self.is_packed], tokens)
        lowered = step.lower(
            jshard.abstract_state(create, tx, plan), jshard.shard_batch(batch, plan)
        )
        return lowered.compile(absent_gpu_options([plan.axes.device]))


OFFLOADED = {"offload": ["activations", "optimizer"]}
FEATURES = {
    "scan, offloading and a bare jit": Feature(
        {"data": 2}, OFFLOADED | {"remat": "attention"}, has=("host slice",), is_bare=True
    ),
    "offloading, tensor parallelism and microbatches": Feature(
        {"data": 2, "model": 2}, OFFLOADED | {"microbatches": 2}, has=("host slice", "replicas")
    ),
    "FP8, HSDP and remat by layer": Feature(
        {"replica": 2, "data": 2},
        {"fp8": True, "remat": "full:2,minimal"},
        {"layers": 4},
        has=("unfilled", "replicas"),
    ),
    "unrolled, ZeRO 1, and heads that do not divide": Feature(
        {"data": 2, "model": 2},
        {"zero": 1, "compute_dtype": "float16"},
        {"scan": False, "layers": 1, "heads": 3, "kv_heads": 1},
        has=("replicas",),
    ),
    "manual tensor parallelism in FP8": Feature({"model": 2}, {"fp8": True}, is_manual=True),
    "packed documents across a context axis": Feature(
        {"context": 2}, {"context_method": "all-gather"}, is_packed=True
    ),
    "plain attention in tiles, by all-to-all": Feature(
        {"context": 2}, {"context_method": "all-to-all", "compute_dtype": None}
    ),
    "experts": Feature(
        {"expert": 2, "model": 2},
        model={"layers": 2},
        preset="mixtral-tiny",
        has=("collective under data",),
    ),
    "a pipeline with virtual stages in FP8": Feature(
        {"stage": 2, "model": 2},
        {"microbatches": 4, "virtual_stages": 2, "fp8": True},
        {"layers": 4},
        has=("replicas",),
    ),
}


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(attention_tiles, "PLAIN_TILE", 128)
    monkeypatch.setattr(attention_tiles, "FLASH_TILE", 128)


@pytest.mark.parametrize("name", FEATURES)
def test_a_features_program_is_sound(name):
    feature = FEATURES[name]
    compiled = feature.compiled()
    found = Audit.of(compiled)
    assert found.faults == {}
    assert all(found.checked[kind] for kind in ("collective", *feature.has)), found.checked
    meant = {(False, False), (True, True)} if feature.plan.get("fp8") else set()
    assert set(fp8_accumulations(compiled.as_text())) == meant


@pytest.mark.parametrize("program", ["train", "decode"])
def test_lora_and_generation_are_sound(program):
    subject = job(
        {"data": 2, "model": 2}, model="llama-tiny", layers=1, batch=4, seq=128, lora_rank=8
    )
    report = (
        subject.inspect() if program == "train" else inspect_inference(subject, program, "compiler")
    )
    found = Audit(report.hlo, 4)
    assert (found.faults, found.checked["collective"] > 0) == ({}, True)


def test_the_guard_of_host_slices_is_on_for_just_the_versions_that_need_it(monkeypatch):
    is_needed = runtime.MISPLACES_HOST_SLICES
    monkeypatch.setattr(runtime, "MISPLACES_HOST_SLICES", False)
    found = Audit.of(Feature({"data": 1}, {"offload": "activations"}, is_bare=True).compiled())
    assert found.kinds == ({"slice"} if is_needed else set())
