"""A sharded state is saved, and comes back the same."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import optax

import jshard
from jshard.scripts.check import common
from jshard.scripts.check.common import Outcome, Setup
from jshard.utils.files import disk
from jshard.utils.runtime import processes
from jshard.utils.trees import leaves_with_paths

ADVICE = (
    "Give --folder a place that has room, and that every host can write to and sees alike. A "
    "run's --out needs the same."
)


def check(setup: Setup) -> Outcome:
    # Orbax is slow to import, and if it is missing that is this check's failure alone.
    from jshard.checkpoints import Checkpoints, load

    create, tx = functools.partial(common.two_matrices, 1024), optax.adam(1e-3)
    plan = jshard.make_plan(create, setup.data_mesh)
    state = jshard.init_state(create, tx, plan)
    with scratch_folder(setup) as folder:
        with Checkpoints(folder) as checkpoints:
            checkpoints.save(state)
        restored = load(folder, jshard.abstract_state(create, tx, plan)).state
        saved, found = common.on_host([state, restored], plan.mesh)
    for (path, x), y in zip(leaves_with_paths(saved), jax.tree.leaves(found), strict=True):
        if not np.array_equal(x, y):
            return Outcome(False, f"{path} came back changed from a checkpoint in {folder.parent}.")
    return Outcome(True, f"A state saved in {folder.parent} came back exactly.")


@contextlib.contextmanager
def scratch_folder(setup: Setup) -> Iterator[Path]:
    # Hosts seldom share their temporary folders.
    parent = setup.folder or Path("." if jax.process_count() > 1 else tempfile.gettempdir())
    folder = Path(processes.on_first(lambda: _new_folder(parent)))
    try:
        yield folder
        processes.gather(None)  # Another process may still be reading.
    finally:
        if processes.is_first():
            shutil.rmtree(folder, ignore_errors=True)


def _new_folder(parent: Path) -> str:
    with disk.explained(f"write to {parent}"):
        return tempfile.mkdtemp(prefix="jshard-check-", dir=parent.absolute())
