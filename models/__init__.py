"""Language models in Flax NNX, their Hugging Face checkpoints, and policies for any model."""

from jshard.models.context import extend_context
from jshard.models.creation import create, rules
from jshard.models.families.llama import llama_like
from jshard.models.family import Tensor
from jshard.models.finetuning.runs import load
from jshard.models.finetuning.training import finetune
from jshard.models.generation.generate import generate
from jshard.models.hub import export, load_adapter
from jshard.models.layers.decoder import loss
from jshard.models.lora import add_lora
from jshard.models.optimizers import muon
from jshard.models.policy import Policy, Replacement, Transform
from jshard.models.quantizing import quantize
from jshard.models.registry import PRESETS, register
from jshard.models.sharding import shard, unshard
from jshard.models.vocabulary import grow_vocabulary

__all__ = [
    "PRESETS",
    "Policy",
    "Replacement",
    "Tensor",
    "Transform",
    "add_lora",
    "create",
    "export",
    "extend_context",
    "finetune",
    "generate",
    "grow_vocabulary",
    "llama_like",
    "load",
    "load_adapter",
    "loss",
    "muon",
    "quantize",
    "register",
    "rules",
    "shard",
    "unshard",
]
