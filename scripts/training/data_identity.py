"""What is known of a run's data, which no resume may change."""

from typing import Any

from jshard.scripts.training.feed import Data
from jshard.scripts.training.flags import TrainFlags


def data_identity(data: Data, run: TrainFlags) -> dict[str, dict[str, Any]]:
    training = data.training
    found = {
        "--seq": training.seq,
        "--seed": run.seed,
        "tokens": training.counts["tokens"],
        "digest": training.digest[:16],
        "sequences to train on": len(training),
        "--data-weights": training.weights and [round(share, 12) for share in training.weights],
        # Padding ends each epoch, so a position means one thing only for one size of batch.
        "the --batch of --epochs": data.batch if data.epochs else None,
    }
    return {"dataset": found}
