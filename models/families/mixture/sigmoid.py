"""What DeepSeek-V3 and GLM-4.5 share of their checkpoints: the router, and the end layers."""

import dataclasses
import functools
import re
from typing import Any

from jshard.models.families.llama.layer_types import every_layer
from jshard.models.families.mixture import relatives
from jshard.models.families.mixture.model import MixtureConfig
from jshard.models.family import Settings, require
from jshard.utils.errors import ShardingError, require_count, require_positive

_COUNTS = {
    "experts": "n_routed_experts",
    "top_k": "num_experts_per_tok",
    "expert_width": "moe_intermediate_size",
    "groups": "n_group",
    "top_groups": "topk_group",
}
tensors = functools.partial(relatives.tensors, shared="shared_experts")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SigmoidConfig(MixtureConfig):
    sigmoid_router: bool = True
    predictors: int = 0  # layers stored after the last, to predict further tokens; jshard runs none


def read(settings: Settings) -> dict[str, Any]:
    require(settings, "scoring_func", "sigmoid")
    require(settings, "topk_method", "noaux_tc")
    require(settings, "moe_layer_freq", 1)
    counts = {
        **settings,
        "n_routed_experts": settings.get("num_local_experts", settings["n_routed_experts"]),
    }
    for name in _COUNTS.values():
        require_count(name, counts[name])
    for name in ("first_k_dense_replace", "n_shared_experts"):
        if not isinstance(settings[name], int) or settings[name] < 0:
            raise ShardingError(f"{name} is {settings[name]!r}, which is not a count")
    return {
        **{ours: counts[name] for ours, name in _COUNTS.items()},
        "normalize": bool(settings.get("norm_topk_prob", True)),
        "routed_scale": require_positive(
            "routed_scaling_factor", settings["routed_scaling_factor"]
        ),
        "shared_width": settings["n_shared_experts"] * settings["moe_intermediate_size"],
        "dense_layers": tuple(every_layer(settings)[: settings["first_k_dense_replace"]]),
        "predictors": settings.get("num_nextn_predict_layers", settings.get("num_mtp_layers", 1)),
    }


def write(c: SigmoidConfig) -> dict[str, Any]:
    return {
        **{name: getattr(c, ours) for ours, name in _COUNTS.items()},
        "norm_topk_prob": c.normalize,
        "routed_scaling_factor": c.routed_scale,
        "n_shared_experts": c.shared_width // c.expert_width,
        "first_k_dense_replace": len(c.dense_layers),
        "num_nextn_predict_layers": c.predictors,
        "attention_bias": c.qkv_bias,
    }


def is_carried(c: SigmoidConfig, name: str) -> bool:
    """With no shared expert, transformers stores an empty one."""
    found = re.match(r"model\.layers\.(\d+)\.", name)
    is_extra = found is not None and c.layers <= int(found[1]) < c.layers + c.predictors
    return is_extra or (not c.shared_width and ".shared_experts." in name)
