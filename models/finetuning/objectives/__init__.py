"""What a run learns. `--objective` names one of these, or a class of the user's."""

from jshard import ShardingError
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.objectives.base import Objective, Setting
from jshard.models.finetuning.objectives.next_token import NextToken
from jshard.models.finetuning.objectives.preferences import Preferences
from jshard.models.finetuning.objectives.rewards import Rewards
from jshard.models.layers.config import Config
from jshard.utils.user_files import load_callable

__all__ = ["Objective", "Rewards", "Setting", "make_objective"]

OBJECTIVES: dict[str, type[Objective]] = {"sft": NextToken, "dpo": Preferences, "grpo": Rewards}


def make_objective(flags: JobFlags, config: Config) -> Objective:
    name = flags.objective
    if name not in OBJECTIVES and ":" not in name:
        raise ShardingError(f"--objective {name} is not {', '.join(OBJECTIVES)} or FILE.py:CLASS.")
    kind = OBJECTIVES.get(name) or load_callable("--objective", name, "CLASS")
    if not (
        isinstance(kind, type) and issubclass(kind, Objective) and not kind.__abstractmethods__
    ):
        raise ShardingError(f"{name} must be a subclass of jshard.models.Objective, with a loss.")
    for other, known in OBJECTIVES.items():
        for flag in known.reads:
            if getattr(flags, flag) != getattr(JobFlags, flag) and flag not in kind.reads:
                raise ShardingError(
                    f"--{flag.replace('_', '-')} is for --objective {other}, and {name} has no use "
                    "for it. Drop one."
                )
    return kind(flags, config)
