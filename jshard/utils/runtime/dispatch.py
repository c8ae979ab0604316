"""Run many small programs one after another without deadlocking simulated devices.

XLA's CPU client allows 32 unfinished programs on a device. The launch of one more waits on a thread
of the pool that also runs them, and that pool may have only one for each device. A collective
needs a thread for every device at once, so one that is still unfinished then never ends.
"""

from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def paced(results: Tree) -> Tree:
    """`results`, once those on CPU devices are ready. A GPU's queue is left to run ahead.

    Pass it the result of each program in a loop over a model's arrays.
    """
    for x in jax.tree.leaves(results):
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and _is_on_cpu(x):
            x.block_until_ready()
    return results


def _is_on_cpu(x: jax.Array) -> bool:
    device: Any = next(iter(x.sharding.device_set))
    return device.platform == "cpu"
