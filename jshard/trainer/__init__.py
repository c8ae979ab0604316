"""A whole run for any model and loss: checkpoints, resumption, signals, logs and validation."""

from jshard.trainer.train_function import train

__all__ = ["train"]
