"""The policies that are known, and how one is found."""

import functools
import importlib.metadata
import types
from collections.abc import Mapping
from typing import Any

from jshard import ShardingError
from jshard.models.families.deepseek import DEEPSEEK_V3
from jshard.models.families.gemma.gemma2 import GEMMA2
from jshard.models.families.gemma.gemma3 import GEMMA3
from jshard.models.families.gemma.gemma4 import GEMMA4
from jshard.models.families.glm import GLM4_MOE
from jshard.models.families.gpt2 import GPT2
from jshard.models.families.gpt_oss import GPT_OSS
from jshard.models.families.granite import GRANITE
from jshard.models.families.llama import LLAMA
from jshard.models.families.ministral3 import MINISTRAL3
from jshard.models.families.mistral import MINISTRAL, MISTRAL
from jshard.models.families.mixtral import MIXTRAL
from jshard.models.families.olmo import OLMO2, OLMO3
from jshard.models.families.phi import PHI3
from jshard.models.families.qwen.dense import QWEN2, QWEN3
from jshard.models.families.qwen.hybrid import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT
from jshard.models.families.qwen.moe import QWEN2_MOE, QWEN3_MOE
from jshard.models.families.smollm import SMOLLM3
from jshard.models.family import Family
from jshard.models.layers.config import Config
from jshard.models.policy import Policy

ENTRY_POINTS = "jshard.policies"

_policies: dict[type | str, Policy] = {}
_presets: dict[str, Config] = {}
PRESETS: Mapping[str, Config] = types.MappingProxyType(_presets)


def register(policy: Policy) -> Policy:
    """Have `policy` found by its `model_class` and `model_type`, ahead of any earlier one."""
    if not isinstance(policy, Policy) or not (policy.model_class or policy.model_type):
        raise ShardingError("register takes a Policy with a model_class or a model_type.")
    if policy.family and not policy.model_type:
        raise ShardingError("A family's policy needs the model_type of its config.json.")
    # A sharded model whose class was replaced must lead back to the same policy.
    replaced = [each.new for each in policy.replacements if each.old is policy.model_class]
    _policies.update(
        {key: policy for key in (policy.model_class, policy.model_type, *replaced) if key}
    )
    _presets.update(policy.family.presets if policy.family else {})
    return policy


def find_policy(subject: Any) -> Policy:
    """The policy of a model, a config, a class or a `model_type`. A class's comes first."""
    if policy := known_policy(subject):
        return policy
    classes, model_types = _keys_of(subject)
    names = [*(own.__qualname__ for own in classes[:1]), *model_types]
    known = ", ".join(dict.fromkeys(policy.name for policy in _policies.values()))
    raise ShardingError(
        f"No policy is known for {' or '.join(map(repr, names))}. There are policies for {known}. "
        "Pass or register a jshard.models.Policy of your own, give jshard.make_plan a dict of "
        "rules, or let jshard.solve choose the layout."
    )


def find_family(subject: Config | str) -> Family:
    policy = find_policy(subject)
    if policy.family is None:
        raise ShardingError(f"The policy of {policy.name} has no family, so cannot build a model.")
    return policy.family


def known_families() -> list[str]:
    _register_installed()
    return sorted(key for key, x in _policies.items() if isinstance(key, str) and x.family)


def known_policy(subject: Any) -> Policy | None:
    if isinstance(subject, Policy):
        return subject
    classes, model_types = _keys_of(subject)
    keys: list[Any] = [*classes, *model_types]
    if not any(key in _policies for key in keys):
        _register_installed()
    return next((_policies[key] for key in keys if key in _policies), None)


def _keys_of(subject: Any) -> tuple[tuple[type, ...], list[str]]:
    """Its classes, the nearest first, and its `model_type` if it has one."""
    if isinstance(subject, str):
        return (), [subject]
    config = config_of(subject)
    fields = config if isinstance(config, Mapping) else {}
    model_type = getattr(config, "model_type", fields.get("model_type"))
    own = subject if isinstance(subject, type) else type(subject)
    return own.__mro__, [model_type] if isinstance(model_type, str) else []


def config_of(model: Any) -> Any:
    return getattr(model, "config", model)


@functools.cache
def _register_installed() -> None:
    """Policies that installed packages offer, which is how the command comes to know them."""
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        policy = entry.load()
        if policy.model_class not in _policies and policy.model_type not in _policies:
            register(policy)


for _policy in (
    *(LLAMA, GPT2, MISTRAL, MINISTRAL, MINISTRAL3, QWEN2, QWEN3, MIXTRAL, QWEN2_MOE, QWEN3_MOE),
    *(QWEN3_NEXT, QWEN3_5, QWEN3_5_MOE, GEMMA2, GEMMA3, GEMMA4, PHI3, OLMO2, OLMO3, SMOLLM3),
    *(GRANITE, DEEPSEEK_V3, GLM4_MOE, GPT_OSS),
):
    register(_policy)
