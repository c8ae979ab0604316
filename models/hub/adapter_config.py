"""PEFT's adapter_config.json: which modules have LoRA, and at what rank and scale."""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jshard.models.family import Settings, require
from jshard.utils.errors import ShardingError, require_count
from jshard.utils.files import hub as files

FILE = "adapter_config.json"
# PEFT has no field for an extended context. This one holds the changed fields of config.json.
BASE_OVERRIDES = "base_config_overrides"
MATCH_SECONDS = 1.0  # A regular expression can take for ever, even on a module's name.

_HONOURED = (
    *("peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "ensure_weight_tying", "init_lora_weights", "lora_dropout"),
    *("target_parameters", "base_model_name_or_path", "revision", BASE_OVERRIDES),
)
# Bookkeeping, how it was initialized, and settings of features that are refused when they are on.
# PEFT itself corrects fan_in_fan_out by the kind of each layer.
_WITHOUT_EFFECT = (
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "fan_in_fan_out"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size", "modules_to_tie", "target_modules_to_tie"),
)
# The others (PiSSA, OLoRA, LoftQ...) change the base's weights too, or how the adapter trains.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclasses.dataclass(frozen=True)
class AdapterConfig:
    """A module is named as in transformers: `model.layers.0.self_attn.q_proj`."""

    source: files.Source
    settings: Settings
    spelt: Callable[[str], str] = str  # a module's name, as the adapter has it

    @property
    def base(self) -> str | None:
        return self.settings.get("base_model_name_or_path") or None

    def is_target(self, module: str, *, is_linear: bool) -> bool | None:
        """None if the config leaves that to PEFT's table of defaults."""
        targets, is_saved, module = (
            self.settings.get("target_modules"),
            self.is_saved(module),
            self.spelt(module),
        )
        if is_saved or self._names(self.settings.get("exclude_modules"), module):
            return False
        if targets is None:
            return None
        if isinstance(targets, str) and targets.lower() == "all-linear":
            return is_linear
        is_exact = isinstance(targets, str) or module in targets
        return self._names(targets, module) and (is_exact or self._is_in_chosen_layer(module))

    def is_target_parameter(self, name: str) -> bool:
        return self._names(self.settings.get("target_parameters"), self.spelt(name))

    @property
    def dropout(self) -> float:
        return float(self.settings.get("lora_dropout") or 0)

    def is_saved(self, module: str) -> bool:
        """Whether it is trained and stored whole."""
        parts = self.spelt(module).split(".")
        within = [".".join(parts[: i + 1]) for i in range(len(parts))]
        endings = tuple(self.settings.get("modules_to_save") or ())
        return any(name.endswith(endings) for name in within)

    def rank(self, module: str) -> int:
        return self._by_pattern("rank_pattern", module, self.settings.get("r", 8))

    def scale(self, module: str) -> float:
        alpha = self._by_pattern("alpha_pattern", module, self.settings.get("lora_alpha", 8))
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _by_pattern(self, field: str, module: str, default: Any) -> Any:
        patterns, module = (self.settings.get(field) or {}).items(), self.spelt(module)
        return next((x for key, x in patterns if self._match(rf"(.*\.)?({key})", module)), default)

    def _names(self, names: str | list[str] | None, module: str) -> bool:
        if isinstance(names, str):
            return bool(self._match(names, module))
        return any(f".{module}".endswith(f".{name}") for name in names or ())

    def _is_in_chosen_layer(self, module: str) -> bool:
        layers = self.settings.get("layers_to_transform")
        if layers in (None, []):
            return True
        lists = _as_list(self.settings.get("layers_pattern") or "[^.]*")
        found = (self._match(rf"(?:.*?\.)??(?:{x})\.(?P<layer>\d+)\..*", module) for x in lists)
        return next((int(x["layer"]) in _as_list(layers) for x in found if x), False)

    def _match(self, pattern: str, module: str) -> Any:
        import regex  # Unlike re, it can give up.

        try:
            return regex.fullmatch(pattern, module, timeout=MATCH_SECONDS)
        except (regex.error, TimeoutError, RecursionError) as error:
            raise ShardingError(
                f"In {FILE} of {self.source}, the pattern {pattern[:80]!r} cannot be used: {error}."
            ) from error


def read_adapter_config(source: files.Source) -> AdapterConfig:
    path = files.find_file(source, FILE)
    if path is None:
        raise ShardingError(f"{source} has no {FILE}. Give a folder that PEFT or jshard wrote.")
    settings = files.read_json(path)
    try:
        _check(settings)
    except ShardingError as error:
        raise ShardingError(
            f"Cannot load the adapter {source}: in {FILE}, {str(error).rstrip('.')}. If PEFT loads "
            "it, merge it there with merge_and_unload() and use the result as the model."
        ) from error
    return AdapterConfig(source, settings)


def _check(settings: Settings) -> None:
    require(settings, "peft_type", "LORA")
    require(settings, "task_type", "CAUSAL_LM", None)
    require(settings, "bias", "none")
    require(settings, "revision", None, "main")
    require(settings, "init_lora_weights", *_PLAIN_INITIALIZATIONS)
    for name, value in settings.items():  # Each of PEFT's other features is off when it is empty.
        if value and name not in _HONOURED + _WITHOUT_EFFECT:
            raise ShardingError(f"{name} is {str(value)[:80]}, which jshard does not support")
    for name, item, whole in (
        ("target_modules", str, str | list),
        ("exclude_modules", str, str | list),
        ("layers_pattern", str, str | list),
        ("modules_to_save", str, list),
        ("target_parameters", str, list),
        ("layers_to_transform", int, int | list),
        (BASE_OVERRIDES, dict, dict),
        ("rank_pattern", dict, dict),
        ("alpha_pattern", dict, dict),
        ("base_model_name_or_path", str, str),
    ):
        value = settings.get(name)
        is_right = isinstance(value, whole) and all(isinstance(x, item) for x in _as_list(value))
        if value is not None and not is_right:
            raise ShardingError(f"{name} cannot be {str(value)[:80]}")
    rate = settings.get("lora_dropout") or 0
    if not isinstance(rate, int | float) or not 0 <= rate < 1:
        raise ShardingError(f"lora_dropout={rate!r} must be at least 0 and below 1")
    for rank in (settings.get("r", 8), *(settings.get("rank_pattern") or {}).values()):
        require_count("r", rank)
    for alpha in (settings.get("lora_alpha", 8), *(settings.get("alpha_pattern") or {}).values()):
        if not isinstance(alpha, int | float) or not math.isfinite(alpha):
            raise ShardingError(f"lora_alpha={alpha!r} is not a number")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def settings_of_adapter(
    shapes: Mapping[str, tuple[int, float]],
    modules: Collection[str],
    parameters: Collection[str],
    last_parts: int | None,
) -> dict[str, Any]:
    """`shapes` has the rank and alpha of each module with LoRA, out of all of the `modules`.

    Some of those are `parameters`. A name is cut to its `last_parts`, if all that end so are alike.
    """
    rank, alpha = collections.Counter(shapes.values()).most_common(1)[0][0]

    def ending(module: str) -> str:
        return ".".join(module.split(".")[-last_parts:]) if last_parts else module

    found = collections.defaultdict(set)
    for module in modules:
        found[ending(module)].add(shapes.get(module))
    short = {x: ending(x) if len(found[ending(x)]) == 1 else x for x in shapes}
    named = {short[module]: shape for module, shape in shapes.items()}
    of_parameters = sorted({short[x] for x in shapes if x in parameters})
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "target_modules": sorted(named.keys() - set(of_parameters)),
        **({"target_parameters": of_parameters} if of_parameters else {}),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: x for name, (x, _) in named.items() if x != rank},
        "alpha_pattern": {name: x for name, (_, x) in named.items() if x != alpha},
        "bias": "none",
    }
