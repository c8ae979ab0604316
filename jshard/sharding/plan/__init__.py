"""The Plan: a model's layout, and the ways to show and save it."""

import dataclasses

from jshard.sharding.layout import ModelLayout
from jshard.sharding.plan.diff import format_diff
from jshard.sharding.plan.rules_file import format_rules
from jshard.sharding.plan.saving import plan_to_json
from jshard.sharding.plan.table import format_plan


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(ModelLayout):
    """How a model is laid out on a mesh. `make_plan` and `solve` make one. Print it to see."""

    def to_json(self) -> str:
        """The plan as JSON text, which `jshard.plan_from_json` reads."""
        return plan_to_json(self)

    def to_rules(self) -> str:
        """The plan as the text of a rules file, for `--rules` and `jshard.read_rules`."""
        return format_rules(self)

    def diff(self, other: "Plan") -> str:
        """Where `other` differs, as tables. If both were solved, what each operation costs too."""
        return format_diff(self, other)

    def __repr__(self) -> str:
        return format_plan(self)
