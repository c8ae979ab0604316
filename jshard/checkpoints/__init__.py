"""Checkpoints of a TrainState: written in the background, whole or not at all, for any mesh."""

from jshard.checkpoints.frozen import fingerprint
from jshard.checkpoints.reading import Restored, load
from jshard.checkpoints.writing import Checkpoints

__all__ = ["Checkpoints", "Restored", "fingerprint", "load"]
