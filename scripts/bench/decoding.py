"""jshard's inference as a contender, measured or compiled for GPUs that are not attached."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard.hardware.profiles import find_hardware
from jshard.models.finetuning.flags import ClusterFlags
from jshard.models.finetuning.job import Job
from jshard.models.generation.decoding import Drawn, Work, new_tokens, slots_for
from jshard.models.generation.programs import TOKENS_A_CALL, programs_for
from jshard.models.generation.sampling import Sampling
from jshard.models.layers.decoder import Decoder
from jshard.scripts.bench import inputs
from jshard.scripts.bench.case import Case
from jshard.scripts.bench.jobs import attached_job, compile_only_job, predicted
from jshard.scripts.bench.timing import (
    COPY_BYTES,
    NEW_TOKENS,
    Decode,
    copy_rate,
    jax_peak_bytes,
    time_decoding,
    time_each,
)
from jshard.scripts.commands.tp_paths import inspect_inference


def measure_forward(case: Case, folder: Path) -> dict[str, Any]:
    job = attached_job(case)
    model, forward = _model(job), programs_for(job.plan, case.tp).forward
    batches = np.load(folder / "tokens.npy")
    figures = time_each(lambda tokens: forward(model, tokens).block_until_ready(), batches)
    return {**figures, "peak_bytes": jax_peak_bytes()}


def measure_decode(case: Case, folder: Path) -> dict[str, Any]:
    job = attached_job(case)
    figures = time_decoding(jshard_decoder(job, case.tp), np.load(folder / "tokens.npy"))
    return {**figures, "peak_bytes": jax_peak_bytes(), "copy_bytes_per_s": _copy_rate()}


def jshard_decoder(job: Job, tp: str) -> Decode:
    model = _model(job)

    def decode(prompts: np.ndarray) -> Iterator[np.ndarray]:
        work, every = Work(prompts.tolist(), NEW_TOKENS), range(len(prompts))
        steps = new_tokens(model, job.plan, tp, work, Sampling(), every)
        held: list[Drawn] = []
        for drawn in steps:
            held += drawn
            if len(held) >= len(prompts):  # A large batch takes several prefills.
                by_text, held = sorted(held, key=lambda x: x.number), []
                yield np.reshape([x.token for x in by_text], (len(prompts), -1)).T

    return decode


def _model(job: Job) -> Decoder:
    return inputs.placed_weights(job.plan, job.plan.compute_dtype)


def _copy_rate() -> float:
    copy = jax.jit(jnp.copy)
    x = jax.random.bits(jax.random.key(0), (COPY_BYTES // 4,), jnp.uint32)
    return copy_rate(lambda: copy(x), jax.block_until_ready)


def predict_forward(case: Case, cluster: ClusterFlags) -> dict[str, Any]:
    return predicted(inspect_inference(compile_only_job(case, cluster), "forward", case.tp))


def predict_decode(case: Case, cluster: ClusterFlags) -> dict[str, Any]:
    job = compile_only_job(case, cluster)
    prefill = inspect_inference(job, "prefill", case.tp)
    slots = slots_for(job.seq + NEW_TOKENS - 1, job.config.context)
    figures = predicted(inspect_inference(dataclasses.replace(job, seq=slots), "decode", case.tp))
    return {
        **figures,
        "step_ms": figures["step_ms"] / TOKENS_A_CALL,
        "prefill_ms": prefill.step_ms,
        "copy_bytes_per_s": find_hardware(cluster.hardware or "h100").memory_bandwidth,
    }
