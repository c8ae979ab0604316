"""Layers of several kinds in config.json: their `layer_types`, and a RoPE for each type."""

from collections.abc import Callable
from typing import Any

from jshard.models.families.llama.checkpoint import write_scaling
from jshard.models.families.llama.model import LlamaConfig
from jshard.models.family import Settings, require
from jshard.models.layers.config import MAX_LAYERS
from jshard.utils.errors import ShardingError, require_count

FULL, SLIDING = "full_attention", "sliding_attention"


def every_layer(settings: Settings) -> range:
    require_count("num_hidden_layers", count := settings["num_hidden_layers"])
    return range(min(count, MAX_LAYERS + 1))


def read_full_layers(
    settings: Settings, is_full: Callable[[int], Any], other: str = SLIDING
) -> tuple[int, ...]:
    """Those with full attention, by layer_types or else by `is_full`. The rest are `other`."""
    layers, kinds = every_layer(settings), settings.get("layer_types")
    if kinds is None:
        return tuple(filter(is_full, layers))
    if len(kinds) != len(layers) or set(kinds) - {FULL, "attention", other}:  # its older name too
        raise ShardingError(f"layer_types must give each of {len(layers)} layers {FULL} or {other}")
    return tuple(i for i in layers if kinds[i] != other)


def read_windows(settings: Settings, is_full: Callable[[int], Any]) -> dict[str, Any]:
    full = read_full_layers(settings, is_full)
    if len(full) == len(every_layer(settings)):
        return {}
    require_count("sliding_window", settings["sliding_window"])
    return {"window": settings["sliding_window"], "full_layers": full}


def read_switched_windows(settings: Settings, is_full: Callable[[int], Any]) -> dict[str, Any]:
    """Where use_sliding_window turns them on."""
    is_used = settings["use_sliding_window"] and settings["sliding_window"] is not None
    if not is_used and SLIDING in (settings.get("layer_types") or ()):
        raise ShardingError(
            f"layer_types has {SLIDING}, which needs use_sliding_window and a sliding_window"
        )
    return read_windows(settings, is_full if is_used else lambda _: True)


def every_nth(settings: Settings, name: str) -> Callable[[int], bool]:
    """Whether a layer is the last of a period, whose length is the field `name`."""

    def is_last(layer: int) -> bool:
        require_count(name, settings[name])
        return (layer + 1) % settings[name] == 0

    return is_last


def write_windows(c: LlamaConfig) -> dict[str, Any]:
    """With no window, any that the source states stays, as transformers may need a number."""
    kinds = [SLIDING if c.window_of(i) else FULL for i in range(c.layers)]
    return {"layer_types": kinds, **({"sliding_window": c.window} if c.window else {})}


def write_switched_windows(c: LlamaConfig) -> dict[str, Any]:
    return {**write_windows(c), "use_sliding_window": bool(c.window), "sliding_window": c.window}


def respell_ropes(settings: Settings) -> Settings:
    """The full layers' RoPE goes where Llama's is, and the others' base in rope_local_base_freq."""
    by_type = settings.get("rope_parameters") or {}
    if by_type.keys() - {FULL, SLIDING}:
        raise ShardingError(f"rope_parameters must have only {FULL} and {SLIDING}")
    local = by_type.get(SLIDING) or {}
    require({"rope_type": local.get("type", "default"), **local}, "rope_type", "default")
    require(local, "partial_rotary_factor", 1.0, None)
    stated = settings.get("rope_local_base_freq", settings["rope_theta"])
    return {
        **settings,
        "rope_scaling": {**(by_type.get(FULL) or {}), **(settings.get("rope_scaling") or {})},
        "rope_parameters": None,
        "rope_local_base_freq": float({"rope_theta": stated, **local}["rope_theta"]),
    }


def write_ropes(c: LlamaConfig) -> dict[str, Any]:
    full = {"rope_type": "default", **(write_scaling(c) or {}), "rope_theta": c.rope_theta}
    local = {"rope_type": "default", "rope_theta": c.local_rope_theta}
    return {"rope_parameters": {FULL: full, SLIDING: local}}
