"""Which of a run's checkpoints stay."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from jshard.checkpoints.manifest import Damaged, read_manifest, step_path
from jshard.utils.defaults import is_given


@dataclasses.dataclass(frozen=True)
class Retention:
    newest: int  # how many
    through: int = -1  # Steps up to this one stay too.
    every: int = 0
    best: int = 0  # how many
    milestones: Sequence[int] = ()  # which an earlier `every` kept

    def is_milestone(self, step: int) -> bool:
        return step in self.milestones or bool(self.every and step % self.every == 0)

    def best_of(self, steps: Sequence[int], losses: Mapping[int, float]) -> list[int]:
        return sorted((x for x in steps if x in losses), key=losses.__getitem__)[: self.best]

    def kept(self, steps: list[int], losses: Mapping[int, float]) -> list[int]:
        chosen = {*steps[-self.newest :], *self.best_of(steps, losses)}
        return [x for x in steps if x <= self.through or x in chosen or self.is_milestone(x)]


def retention_of(
    folder: Path, steps: list[int], keep: int, every: int | None = None, best: int | None = None
) -> Retention:
    """What is not given is as the folder was last told."""
    found = _stored(folder, steps, keep)
    if is_given(keep):
        found = dataclasses.replace(found, newest=int(keep), through=-1)
    if every is not None and every != found.every:
        milestones = list(filter(found.is_milestone, steps))
        found = dataclasses.replace(found, every=every, milestones=milestones)
    return found if best is None else dataclasses.replace(found, best=best)


def _stored(folder: Path, steps: list[int], keep: int) -> Retention:
    for step in reversed(steps):
        with contextlib.suppress(Damaged):
            if stored := read_manifest(step_path(folder, step)).keep:
                return Retention(**stored)
    # An earlier release wrote them. If there are more than its default, they were asked for.
    return Retention(int(keep), steps[-1] if len(steps) > keep else -1)
