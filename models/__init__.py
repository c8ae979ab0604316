"""Language models in Flax NNX, their Hugging Face checkpoints, and policies for any model."""

from jshard.models.context import extend_context
from jshard.models.creation import create, rules
from jshard.models.families.llama import llama_like
from jshard.models.family import Tensor
from jshard.models.finetuning.objectives import Objective
from jshard.models.finetuning.runs import load
from jshard.models.finetuning.training import finetune
from jshard.models.generation.generate import Completion, generate, sample
from jshard.models.hub import export, load_adapter
from jshard.models.layers.decoder import loss
from jshard.models.lora import add_lora
from jshard.models.optimizers import muon
from jshard.models.policy import Policy, Replacement, Transform
from jshard.models.quantizing import quantize
from jshard.models.registry import PRESETS, register
from jshard.models.scoring import evaluate, log_probs
from jshard.models.sharding import shard, unshard
from jshard.models.vocabulary import grow_vocabulary

__all__ = [
    "PRESETS",
    "Completion",
    "Objective",
    "Policy",
    "Replacement",
    "Tensor",
    "Transform",
    "add_lora",
    "create",
    "evaluate",
    "export",
    "extend_context",
    "finetune",
    "generate",
    "grow_vocabulary",
    "llama_like",
    "load",
    "load_adapter",
    "log_probs",
    "loss",
    "muon",
    "quantize",
    "register",
    "rules",
    "sample",
    "shard",
    "unshard",
]
