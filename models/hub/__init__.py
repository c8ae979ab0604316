"""Hugging Face checkpoints, in and out."""

from jshard.models.hub.adapter_loading import load_adapter
from jshard.models.hub.config import read_config
from jshard.models.hub.exporting import export
from jshard.models.hub.loading import load

__all__ = ["export", "load", "load_adapter", "read_config"]
