"""A checkpoint with towers for images or sound, of which jshard takes the text model."""

import re
from typing import Any

from jshard.models.family import Settings
from jshard.utils.errors import ShardingError

# By the whole checkpoint's model_type, the usual one of its text model.
TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_TIED = "tie_word_embeddings"
_TEXT_MODEL = re.compile(r"(model\.)?language_model\.(model\.)?")


def is_multimodal(settings: Settings) -> bool:
    return str(settings.get("model_type")) in TEXT_TYPES


def text_settings(settings: Settings) -> Settings:
    """Those of a checkpoint of the text model alone."""
    if not is_multimodal(settings):
        return settings
    if not isinstance(text := settings["text_config"], dict):
        raise ShardingError("text_config must hold the text model's fields")
    tied = {} if settings.get(_TIED) is None else {_TIED: settings[_TIED]}
    return {"model_type": TEXT_TYPES[settings["model_type"]], **text, **tied}


def with_text_settings(whole: Settings, text: Settings) -> dict[str, Any]:
    own = {
        name: x for name, x in text.items() if name not in ("architectures", "dtype", "torch_dtype")
    }
    return {**whole, "text_config": own, _TIED: text[_TIED]}


def text_name(name: str) -> str | None:
    """A tensor's or a module's name in the text model alone, if it is spelt as a part of more."""
    if (found := _TEXT_MODEL.match(name)) is None:
        return None
    rest = name[found.end() :]
    return rest if rest.startswith("lm_head") else f"model.{rest}"


def whole_name(name: str) -> str:
    """The reverse of `text_name`, as transformers names the modules of the whole model."""
    return re.sub(r"^model\.", "model.language_model.", name)
