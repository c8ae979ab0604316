"""Compare odd programs with one device: `python -m tests.generated FIRST COUNT`."""

import argparse
import faulthandler
import gc
import multiprocessing
import os
import traceback

import jax

from tests.conftest import simulate_devices
from tests.generated import recognizable
from tests.generated.cases import Case
from tests.generated.control_flow import NESTING
from tests.generated.crossed import FIRST_SEED, Crossed
from tests.generated.layers import SIMPLE

SEEDS_A_PROCESS = 200  # JAX's caches grow with every program.
SECONDS_A_SEED = 120
QUICK_COMPILATION = (
    " --xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
)


def blocks_named(names):
    if not names:
        return SIMPLE, NESTING
    return tuple([x for x in blocks if x.__name__ in names] for blocks in (SIMPLE, NESTING))


def case_of(seed, names=None):
    if seed >= recognizable.FIRST_SEED and not names:
        return Case(seed, (recognizable.RECOGNIZABLE, NESTING))
    return Crossed(seed) if seed >= FIRST_SEED and not names else Case(seed, blocks_named(names))


def check_seeds(seeds, names, pipe):
    """Send what is wrong with each seed, or None."""
    simulate_devices()
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ["XLA_FLAGS"] += QUICK_COMPILATION
    gc.freeze()
    for seed in seeds:
        faulthandler.dump_traceback_later(SECONDS_A_SEED, exit=True)
        try:
            case_of(seed, names).check()
            pipe.send(None)
        except Exception:
            pipe.send(traceback.format_exc(limit=-3)[-2000:])


def outcomes(seeds, names):
    """Each seed and what is wrong with it, from other processes, since XLA may abort one."""
    context = multiprocessing.get_context("spawn")
    while seeds:
        reader, writer = context.Pipe(duplex=False)
        share = seeds[:SEEDS_A_PROCESS]
        worker = context.Process(target=check_seeds, args=(share, names, writer), daemon=True)
        worker.start()
        writer.close()
        for seed in share:
            seeds = seeds[1:]
            try:
                yield seed, reader.recv()
            except EOFError:
                worker.join()
                yield seed, f"The process ended with status {worker.exitcode}."
                break
        worker.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many seeds to run")
    known = sorted({block.__name__ for block in (*SIMPLE, *NESTING)})
    parser.add_argument("--blocks", nargs="+", choices=known, help="build from these alone")
    args = parser.parse_args()
    if not blocks_named(args.blocks)[0]:
        parser.error("--blocks needs one that holds no others, such as dense")
    simulate_devices()
    failed = []
    seeds = range(args.first, args.first + args.count)
    for done, (seed, fault) in enumerate(outcomes(seeds, args.blocks), 1):
        if fault:
            failed.append(seed)
            print(f"=== Seed {seed}\n{case_of(seed, args.blocks)}\n{fault}", flush=True)
        if done % 10 == 0 or done == args.count:
            print(f"jax {jax.__version__}: {done} run, {len(failed)} failed {failed}", flush=True)
    return bool(failed)
