"""Llama and GPT-2 in Flax NNX, with their rule tables and their Hugging Face checkpoints."""

from jshard.models.decoder import loss
from jshard.models.families import PRESETS, create, rules
from jshard.models.generation.generate import generate
from jshard.models.hub import load

__all__ = ["PRESETS", "create", "generate", "load", "loss", "rules"]
