"""What is known of a run's data, which no resume may change."""

from typing import Any

from jshard.scripts.training.feed import Data
from jshard.scripts.training.flags import TrainFlags


def data_identity(data: Data, run: TrainFlags) -> dict[str, dict[str, Any]]:
    sequences = data.training
    found = {
        "--seq": sequences.seq,
        "--seed": run.seed,
        "tokens": len(sequences.tokens),
        "digest": sequences.tokens.digest[:16],
        "sequences to train on": len(sequences),
    }
    return {"dataset": found}
