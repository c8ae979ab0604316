"""A model's config and the form of its weights, as JSON holds them."""

import dataclasses
import typing
from collections.abc import Container, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jshard.models.layers.linear import Buffer, adapters_in
from jshard.utils.trees import variables_by_path

Description = Mapping[str, Any]


def describe_model(model: Any) -> dict[str, Any]:
    variables = variables_by_path(model)
    return {
        "config": _as_json(model.config),
        "source": model.origin.source,
        "seed": model.origin.seed,
        "quantize": next(
            (str(x.dtype) for p, x in variables.items() if _has_scales(p, variables)), None
        ),
        "scan": not isinstance(model.layers, nnx.List),
        "adapters": {
            path: {
                "a": x.a.shape,
                "b": x.b.shape,
                "scale": x.scale,
                "tokens": x.tokens,
                "dropout": x.dropout,
            }
            for path, x in adapters_in(model).items()
        },
        "dtypes": {path: str(x.dtype) for path, x in variables.items() if x.dtype != jnp.float32},
        "frozen": [path for path, x in variables.items() if not isinstance(x, nnx.Param | Buffer)],
    }


def _has_scales(path: str, paths: Container[str]) -> bool:
    return path.endswith("/kernel") and f"{path.removesuffix('kernel')}scales" in paths


def _as_json(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return value
    fields = {x.name: _as_json(getattr(value, x.name)) for x in dataclasses.fields(value)}
    return {"class": type(value).__name__, **fields}


def from_json(kind: type, stored: Description) -> Any:
    """A dataclass again. One inside it is found among those that its field's type names."""
    types, fields = typing.get_type_hints(kind), {}
    for name, value in stored.items():
        if isinstance(value, dict):
            named = {
                x.__name__: x
                for x in (types[name], *typing.get_args(types[name]))
                if isinstance(x, type)
            }
            value = from_json(named[value["class"]], value)
        fields[name] = tuple(value) if isinstance(value, list) else value
    del fields["class"]
    return kind(**fields)
