"""A family of language models: how to build one, and how Hugging Face stores it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jshard import ShardingError
from jshard.models.layers.config import Config
from jshard.models.layers.decoder import Decoder

Settings = Mapping[str, Any]  # a config.json
BOOLEANS = (False, True, None)  # for `require`: a switch that is off by default


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where a parameter lies in a checkpoint. `{}` in `name` is the layer.

    `inward` takes the stored array to the parameter, which is then reshaped or padded. If it gives
    a view, as transposing and splitting do, only a shard's bytes are read, and export writes back
    through it, which fuses what was split. Otherwise `outward` must undo it.

    With `parts`, each slice of the parameter's first dimension is a tensor of its own, whose number
    stands for `{{}}` in `name`. `otherwise` is used in checkpoints that have a tensor of its name.
    """

    name: str
    shape: tuple[int, ...]
    inward: Callable[[np.ndarray], np.ndarray] = np.asarray
    outward: Callable[[np.ndarray], np.ndarray] | None = None
    parts: int = 0
    otherwise: "Tensor | None" = None

    def pieces(self) -> list["Tensor"]:
        """Those that are really stored."""
        names = map(self.name.format, range(self.parts))
        return [dataclasses.replace(self, name=name, parts=0) for name in names] or [self]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model: Callable[..., Decoder]
    config: type[Config]
    architecture: str  # its class in transformers
    read_config: Callable[[Settings], Config]
    write_config: Callable[[Any], Settings]
    tensors: Callable[[Any], dict[str, Tensor]]  # by path, with * for any layer or its number
    prefix: str  # which a checkpoint of the bare model leaves off its names
    ignored: tuple[str, ...] = ()  # endings of tensors that are not weights
    # Whether a tensor is one that the model does not use, and that an export copies unchanged.
    is_carried: Callable[[Any, str], bool] | None = None
    presets: Mapping[str, Config] = dataclasses.field(default_factory=dict)


def require(settings: Settings, name: str, *allowed: Any) -> Any:
    """A field of config.json that must be one of `allowed`, the first being its default."""
    value = settings.get(name, allowed[0])
    if value not in allowed:
        raise ShardingError(
            f"{name} is {value!r}, and jshard supports only {' or '.join(map(repr, allowed))}"
        )
    return value
