"""Hugging Face checkpoints, in and out."""

from jshard.models.hub.adapter_loading import load_adapter
from jshard.models.hub.config import read_config
from jshard.models.hub.exporting import export

__all__ = ["export", "load_adapter", "read_config"]
