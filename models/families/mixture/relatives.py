"""What the families with experts share of their checkpoints and their layout."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec as P

from jshard import ShardingError
from jshard.models.families.llama import llama_like
from jshard.models.families.llama.relatives import rules as llama_rules
from jshard.models.families.mixture.model import MixtureConfig, MixtureOfExperts
from jshard.models.family import BOOLEANS, Settings, Tensor, require
from jshard.models.policy import Policy
from jshard.utils.errors import require_count


def mixture_like(model_type: str, architecture: str, **differences: Any) -> Policy:
    """As `llama_like`."""
    policy = llama_like(
        model_type, architecture, config=MixtureConfig, model=MixtureOfExperts, **differences
    )
    return dataclasses.replace(policy, rules=rules)


def rules(config: MixtureConfig) -> dict[str, P]:
    has_dense = any(i < config.layers for i in config.dense_layers)
    return {
        "layers/*/mlp/router/kernel": P(),
        "layers/*/mlp/experts/gate/kernel": P("expert", None, "model"),
        "layers/*/mlp/experts/up/kernel": P("expert", None, "model"),
        "layers/*/mlp/experts/down/kernel": P("expert", "model", None),
        **{key: spec for key, spec in llama_rules(config).items() if has_dense or "mlp" not in key},
    }


def read_routing(settings: Settings, usual_experts: int) -> dict[str, Any]:
    """As in transformers, the balancing loss counts only with `output_router_logits`."""
    counts = {x: settings[x] for x in ("num_experts", "num_local_experts") if x in settings}
    for name, count in (*counts.items(), ("num_experts_per_tok", settings["num_experts_per_tok"])):
        require_count(name, count)
    if len(set(counts.values())) > 1:
        raise ShardingError("num_experts and num_local_experts name one field, and they differ")
    experts, top_k = next(iter(counts.values()), usual_experts), settings["num_experts_per_tok"]
    if top_k > experts:
        raise ShardingError(f"num_experts_per_tok is {top_k}, and there are {experts} experts")
    coefficient = settings.get("router_aux_loss_coef", 0.001)
    if not isinstance(coefficient, int | float) or not math.isfinite(coefficient):
        raise ShardingError(f"router_aux_loss_coef is {coefficient!r}, which is not a number")
    is_added = require(settings, "output_router_logits", *BOOLEANS)
    return {
        "experts": experts,
        "top_k": top_k,
        "balancing": float(coefficient) if is_added else 0.0,
    }


def write_routing(c: MixtureConfig) -> dict[str, Any]:
    return {
        "num_experts": c.experts,
        "num_local_experts": c.experts,
        "num_experts_per_tok": c.top_k,
        "output_router_logits": bool(c.balancing),
        **({"router_aux_loss_coef": c.balancing} if c.balancing else {}),
    }


def tensors(c: MixtureConfig, module: str, names: Sequence[str]) -> dict[str, Tensor]:
    """The hub has a tensor for each expert, and transformers 5 may store them stacked and fused.

    `module` and `names` are the hub's, for the mixture and for its gate, up and down.
    """
    hub, fused = (f"model.layers.{{}}.{name}" for name in (module, "mlp"))
    width, wide = c.width, c.expert_width

    def matrix(name: str, shape: tuple[int, int], stack: str, rows: int, start: int) -> Tensor:
        stacked = Tensor(
            f"{fused}.experts.{stack}",
            (c.experts, rows, shape[1]),
            lambda x: x[:, start : start + shape[0]].swapaxes(1, 2),
        )
        apart = f"{hub}.experts.{{{{}}}}.{name}.weight"
        return Tensor(apart, shape, np.transpose, parts=c.experts, otherwise=stacked)

    router = Tensor(f"{fused}.gate.weight", (c.experts, width), np.transpose)
    gate, up, down = names
    return {
        "layers/*/mlp/router/kernel": dataclasses.replace(
            router, name=f"{hub}.gate.weight", otherwise=router
        ),
        "layers/*/mlp/experts/gate/kernel": matrix(
            gate, (wide, width), "gate_up_proj", 2 * wide, 0
        ),
        "layers/*/mlp/experts/up/kernel": matrix(up, (wide, width), "gate_up_proj", 2 * wide, wide),
        "layers/*/mlp/experts/down/kernel": matrix(down, (width, wide), "down_proj", width, 0),
    }
