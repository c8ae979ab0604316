"""The tables in docs/results.md: `python -m jshard.scripts.overlap_table`. It needs no GPU."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jshard
import jshard.models
from jshard.models.finetuning.devices import compilable_mesh
from jshard.models.finetuning.flags import ClusterFlags, JobFlags
from jshard.models.finetuning.job import Job, make_job
from jshard.models.finetuning.optimizers import make_optimizer
from jshard.sharding.scope import following

_TENSOR_PARALLEL: dict[str, Any] = {"mesh": "data=8,model=8", "batch": 16, "seq": 8192}
OTHER_LAYOUTS = [
    JobFlags(model="gpt2-xl", mesh="data=8", batch=64, seq=1024, scan=True),
    JobFlags(model="llama2-7b", mesh="replica=4,data=8", batch=64, seq=4096, scan=True),
    JobFlags(model="llama3-8b", scan=True, **_TENSOR_PARALLEL),
    JobFlags(model="llama3-70b", scan=True, **_TENSOR_PARALLEL),
]


def job_on_h100s(flags: JobFlags) -> Job:
    return make_job(flags, compilable_mesh(flags, ClusterFlags("h100"), jshard.HARDWARE["h100"]))


def inspect_by_hand(job: Job) -> jshard.Report:
    """ZeRO as people write it with constraints. The model and activations are jshard's own.

    Stage 1 keeps whole float32 weights, and so gathers after the optimizer. Stage 2 casts the
    shards and gathers them all as the step begins. Stage 3 leaves the gathers to the partitioner.
    """
    plan, tx = job.plan, make_optimizer(1e-4, steps=1000)
    pin, stored = jax.lax.with_sharding_constraint, plan.shardings
    used = plan.structure.unflatten(plan.axes.sharding(p.used) for p in plan.placements)
    kept = used if plan.zero == 1 else stored

    def loss(params: Any, batch: Any) -> jax.Array:
        params = pin(jax.tree.map(lambda x: x.astype(jnp.bfloat16), params), kept)
        return jshard.models.loss(pin(params, used) if plan.zero == 2 else params, batch).value

    def step(state: jshard.TrainState, batch: Any) -> tuple[jshard.TrainState, jax.Array]:
        with following(plan):
            value, gradients = jax.value_and_grad(loss)(state.params, batch)
            shards = pin(state.params, stored)
            updates, opt_state = tx.update(pin(gradients, stored), state.opt_state, shards)
            params = pin(pin(optax.apply_updates(shards, updates), stored), kept)
        return state.replace(params=params, opt_state=opt_state), value

    state = jshard.abstract_state(job.create, tx, plan)
    state = state.replace(
        params=jax.tree.map(lambda x, s: x.update(sharding=s), state.params, kept)
    )
    options = jshard.compiler_options(plan)
    # These two suit only a step that has its schedule written into it.
    del options["xla_gpu_enable_analytical_sol_latency_estimator"]
    del options["xla_gpu_experimental_parallel_collective_overlap_limit"]
    jitted = jax.jit(step, donate_argnums=0, compiler_options=options)
    return jshard.inspect(jitted, state, job.batch_shapes, plan=plan)


def _print_rows(name: str, flags: JobFlags, *wanted: str) -> None:
    job, without = job_on_h100s(flags), job_on_h100s(dataclasses.replace(flags, overlap=False))
    variants: dict[str, Any] = {"on": (Job.inspect, job), "off": (Job.inspect, without)}
    variants["by hand"] = (inspect_by_hand, job)
    for variant in wanted:
        inspect, subject = variants[variant]
        report: Any = inspect(subject)
        cells = [
            name,
            variant,
            f"{report.exposed_ms:.1f} ms ({report.exposed_ms / report.step_ms:.1%})",
            f"{report.step_ms:.0f} ms",
            f"{report.peak_bytes / 2**30:.1f} GiB",
            f"{report.received_bytes('all-gather') / 1e9:.1f} GB",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    print("| layout | overlap | exposed | step | memory | gathered |\n|---|---|---|---|---|---|")
    for scan, zero in itertools.product((False, True), (1, 2, 3)):
        flags = JobFlags(model="llama2-7b", mesh="data=8", batch=16, seq=4096, zero=zero, scan=scan)
        ours = ("on", "off") * (zero != 2)  # With one microbatch, stage 2 is stage 1's program.
        _print_rows(f"ZeRO {zero}, {'scanned' if scan else 'unrolled'}", flags, *ours, "by hand")
    for flags in OTHER_LAYOUTS:
        name = f"{flags.model}, {flags.mesh}, {flags.batch}x{flags.seq}"
        _print_rows(name, flags, "on", "off")


if __name__ == "__main__":
    main()
