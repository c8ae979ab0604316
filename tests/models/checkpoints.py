"""A small Llama checkpoint in Hugging Face's layout, written without transformers."""

import json

from safetensors.numpy import save_file

from tests.helpers import random

CONFIG = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LAYER = {
    "input_layernorm": (32,),
    "post_attention_layernorm": (32,),
    "self_attn.q_proj": (32, 32),
    "self_attn.k_proj": (16, 32),
    "self_attn.v_proj": (16, 32),
    "self_attn.o_proj": (32, 32),
    "mlp.gate_proj": (64, 32),
    "mlp.up_proj": (64, 32),
    "mlp.down_proj": (32, 64),
}
SHAPES = {
    "model.embed_tokens": (100, 32),
    "model.norm": (32,),
    "lm_head": (100, 32),
    **{f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in LAYER.items()},
}
TENSORS = {
    f"{name}.weight": random(*shape, seed=i, scale=0.3)
    for i, (name, shape) in enumerate(SHAPES.items())
}
# It is saved to cut every text to two tokens, as some on the hub are.
TOKENIZER = {
    "version": "1.0",
    "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
    "padding": None,
    "added_tokens": [],
    "normalizer": None,
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": None,
    "decoder": None,
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "c": 2, "ab": 3}, "merges": [["a", "b"]]},
}


def write_checkpoint(folder, tensors=TENSORS, **config):
    (folder / "config.json").write_text(json.dumps({**CONFIG, **config}))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    save_file(tensors, folder / "model.safetensors")
    return folder


TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }} {{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}a {% endif %}"
)


def write_chat_tokenizer(folder, **config):
    """Letters, then <s> (26), </s> (27) and <turn> (28). It starts each text with <s>."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = enumerate(["<s>", "</s>", "<turn>"], 26)
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    one, other = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    tokenizer = {
        **TOKENIZER,
        "added_tokens": [{"id": i, "content": x, "special": True, **flags} for i, x in added],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, one],
            "pair": [start, one, other],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [26], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", "vocab": {chr(97 + i): i for i in range(26)}, "merges": []},
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"bos_token": "<s>", "eos_token": "</s>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
