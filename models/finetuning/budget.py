"""A run's length in tokens, and the days and money that it takes."""

import dataclasses
import decimal
import math
import re
from typing import Annotated, Any

from typer import Option

from jshard import ShardingError
from jshard.sharding.prediction import SPREAD

Tokens = Annotated[
    str | None, Option(metavar="N", help="The run's length, such as 3e11, 300B or 1.5T.")
]
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}


def parse_tokens(text: str) -> int:
    plain = re.sub(r"[_,](?=\d{3})", "", text.strip().lower())
    found = re.fullmatch(r"(\d{1,24}(?:\.\d{1,24})?(?:e\+?\d\d?)?) ?([kmbgt]?)", plain)
    tokens = int(decimal.Decimal(found[1]).scaleb(_POWERS[found[2]])) if found else 0
    if not 0 < tokens <= 10**18:
        raise ShardingError(f"--tokens {text} must be a count from 1 to 1e18, such as 300B.")
    return tokens


@dataclasses.dataclass(frozen=True)
class BudgetFlags:
    tokens: Tokens = None
    price: Annotated[float | None, Option(min=0, help="Of a GPU for an hour.")] = None

    def __post_init__(self) -> None:
        if self.tokens is not None:
            parse_tokens(self.tokens)
        if self.price is not None and not math.isfinite(self.price):
            raise ShardingError(f"--price must be a finite number, not {self.price}.")
        if self.price is not None and self.tokens is None:
            raise ShardingError("--price needs --tokens, the length of the run to price.")


def budget(
    flags: BudgetFlags, step_ms: float | None, tokens_per_step: int, devices: int
) -> dict[str, Any]:
    """`step_ms` is that of a long run. Each figure has a `_range`, and is None if that is."""
    if flags.tokens is None:
        return {}
    tokens = parse_tokens(flags.tokens)
    hours = step_ms and tokens / tokens_per_step * step_ms / 3.6e6
    price = None if flags.price is None else devices * flags.price
    each = {"days": 1 / 24, "gpu_hours": devices, "cost": price}
    found: dict[str, Any] = {"tokens": tokens, "steps": -(-tokens // tokens_per_step)}
    for name, rate in each.items():
        value = found[name] = None if hours is None or rate is None else hours * rate
        spread = None if value is None else [value * (1 - SPREAD), value * (1 + SPREAD)]
        found[f"{name}_range"] = spread
    return found


def format_budget(found: dict[str, Any]) -> str:
    length = f"{found['tokens']:,} tokens are {found['steps']:,} steps"
    if found["days"] is None:
        return f"{length}, whose time is not known."

    def ranged(name: str, unit: str) -> str:
        value, low, high = map(_rounded, (found[name], *found[f"{name}_range"]))
        return f"{value}{unit} ({low} to {high})"

    parts = [ranged("days", " days"), ranged("gpu_hours", " GPU-hours")]
    parts += [] if found["cost"] is None else [f"a cost of {ranged('cost', '')}"]
    return f"{length}: {', '.join(parts)}, predicted, without restarts, saves or validation."


def _rounded(number: float) -> str:
    """A prediction is good for no more digits."""
    return f"{float(f'{number:.3g}'):,.0f}" if number >= 100 else f"{number:.3g}"
