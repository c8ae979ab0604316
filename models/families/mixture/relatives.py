"""What the families with experts share of their checkpoints and their layout."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec as P

from jshard import ShardingError
from jshard.models.families.llama import llama_like
from jshard.models.families.llama.checkpoint import LAYER, linear, mlp
from jshard.models.families.llama.relatives import llama_rules
from jshard.models.families.mixture.model import MixtureConfig, MixtureOfExperts
from jshard.models.family import BOOLEANS, Settings, Tensor, require
from jshard.models.policy import Policy
from jshard.utils.errors import require_count


def mixture_like(model_type: str, architecture: str, **differences: Any) -> Policy:
    """As `llama_like`."""
    usual: Any = {"config": MixtureConfig, "model": MixtureOfExperts, "rules": mixture_rules}
    return llama_like(model_type, architecture, **usual | differences)


def expert_rules(mixture: str) -> dict[str, P]:
    return {
        f"{mixture}/router/kernel": P(),
        f"{mixture}/experts/gate/kernel": P("expert", None, "model"),
        f"{mixture}/experts/up/kernel": P("expert", None, "model"),
        f"{mixture}/experts/down/kernel": P("expert", "model", None),
    }


def mixture_rules(c: MixtureConfig) -> dict[str, P]:
    usual = llama_rules(c)
    if not c.routed_layers:
        return usual
    table, of_mlp = expert_rules("layers/*/mlp"), [key for key in usual if "mlp" in key]
    if c.expert_bias:
        table["layers/*/mlp/router/bias"] = P()
        table["layers/*/mlp/experts/down/bias"] = P()  # It is added where the tokens are.
        table["layers/*/mlp/experts/*/bias"] = P("expert", "model")
    if c.sigmoid_router:
        table["layers/*/mlp/router/balancing_bias"] = P()
    if c.shared_width:
        table |= {key.replace("/mlp/", "/mlp/shared/"): usual[key] for key in of_mlp}
    if c.shared_gate:
        table["layers/*/mlp/shared_gate/kernel"] = P()
    has_dense = len(c.routed_layers) < c.layers
    return table | {key: spec for key, spec in usual.items() if has_dense or key not in of_mlp}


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


def fused_experts(c: MixtureConfig, module: str) -> dict[str, Tensor]:
    """As transformers 5 holds them in `module`: stacked, with gate and up as one tensor."""
    wide, name = c.expert_width, f"{module}.experts"
    both = f"{name}.gate_up_proj", (c.experts, 2 * wide, c.width)
    return {
        "experts/gate/kernel": Tensor(*both, lambda x: x[:, :wide].swapaxes(1, 2)),
        "experts/up/kernel": Tensor(*both, lambda x: x[:, wide:].swapaxes(1, 2)),
        "experts/down/kernel": Tensor(
            f"{name}.down_proj", (c.experts, c.width, wide), lambda x: x.swapaxes(1, 2)
        ),
    }


def tensors(
    c: MixtureConfig,
    module: str = "mlp",
    names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    shared: str = "shared_expert",
) -> dict[str, Tensor]:
    """The hub has a tensor for each expert, and transformers 5 may store them stacked and fused.

    The other arguments are the hub's names: of the mixture, of an expert's gate, up and down, and
    of the shared expert.
    """
    hub, found = f"{LAYER}.{module}", {}
    shapes = [(c.expert_width, c.width)] * 2 + [(c.width, c.expert_width)]
    stacks = fused_experts(c, f"{LAYER}.mlp").items()
    for (path, stack), name, shape in zip(stacks, names, shapes, strict=True):
        apart = f"{hub}.experts.{{{{}}}}.{name}.weight"
        found[f"layers/*/mlp/{path}"] = Tensor(
            apart, shape, np.transpose, parts=c.experts, otherwise=stack
        )
    router = Tensor(f"{LAYER}.mlp.gate.weight", (c.experts, c.width), np.transpose)
    return {
        **found,
        "layers/*/mlp/router/kernel": dataclasses.replace(
            router, name=f"{hub}.gate.weight", otherwise=router
        ),
        "layers/*/mlp/router/balancing_bias": Tensor(
            f"{hub}.gate.e_score_correction_bias", (c.experts,)
        ),
        **mlp("mlp/shared", f"{module}.{shared}", c.width, c.shared_width),
        **linear("mlp/shared_gate", f"{module}.{shared}_gate", c.width, 1),
    }
