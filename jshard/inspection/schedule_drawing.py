"""A pipeline's schedule as text: a row for each stage, and two columns for each tick."""

import string

from jshard.sharding.pipeline_schedule import Schedule

_MOST_STAGES = 16


def draw_schedule(schedule: Schedule, columns: int) -> str:
    """A long schedule is drawn without its middle, in which every stage is busy."""
    passes = (
        (schedule.work(backward=True), string.ascii_lowercase),
        (schedule.work(backward=False), string.ascii_uppercase),
    )
    lines = []
    for stage in range(min(schedule.stages, _MOST_STAGES)):
        row = "".join(
            letters[work.microbatch[tick, stage] % 26] if work.is_real[tick, stage] else "."
            for tick in range(schedule.ticks)
            for work, letters in passes
            if work.is_real[tick].any()
        )
        if len(row) > columns:
            row = f"{row[: columns // 2 - 1]} ~ {row[2 - columns // 2 :]}"
        lines.append(f"{f'stage {stage}':<12}|{row}|")
    return "\n".join(
        [*lines, "A is a microbatch's forward pass, a its backward pass, and . is idle."]
    )
