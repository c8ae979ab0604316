"""A whole run for any model and loss: checkpoints, resumption, signals, logs and validation."""

from jshard.trainer.cluster import join_cluster
from jshard.trainer.run import Description
from jshard.trainer.train_function import train
from jshard.trainer.validation import Validation

__all__ = ["Description", "Validation", "join_cluster", "train"]
