"""SmolLM3: Llama in which some layers have no rotary positions."""

from typing import Any

from jshard import ShardingError
from jshard.models.families.llama import LlamaConfig, layer_types, llama_like
from jshard.models.families.llama.checkpoint import read_biases, write_biases
from jshard.models.family import Settings


def _read(settings: Settings) -> dict[str, Any]:
    layers, rotates = layer_types.every_layer(settings), settings.get("no_rope_layers")
    if rotates is None:
        unrotated = tuple(filter(layer_types.every_nth(settings, "no_rope_layer_interval"), layers))
    elif len(rotates) < len(layers):
        raise ShardingError(f"no_rope_layers must have a 1 or a 0 for each of {len(layers)} layers")
    else:
        unrotated = tuple(i for i in layers if not rotates[i])
    windows = layer_types.read_switched_windows(settings, lambda i: i not in unrotated)
    return {"unrotated_layers": unrotated, **windows, **read_biases(settings, mlp=True)}


def _write(c: LlamaConfig) -> dict[str, Any]:
    rotates = [int(i not in c.unrotated_layers) for i in range(c.layers)]
    return {"no_rope_layers": rotates, **layer_types.write_switched_windows(c), **write_biases(c)}


SMOLLM3 = llama_like(
    "smollm3",
    "SmolLM3ForCausalLM",
    defaults={
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2e6,
        "pad_token_id": 128_004,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "sliding_window": None,
        "no_rope_layer_interval": 4,
    },
    read=_read,
    write=_write,
)
