"""A policy: all that jshard needs to know of one kind of model."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flax import nnx
from jax.sharding import Mesh, PartitionSpec

from jshard.models.family import Family

Rules = Mapping[str, PartitionSpec]


@dataclasses.dataclass(frozen=True)
class Transform:
    """What is done to a parameter on its way into its shards, and what undoes that."""

    inward: Callable[[Any], Any]
    outward: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Replacement:
    """Each NNX module of the class `old`, the model included, becomes one of the class `new`.

    With no functions it keeps its attributes, and only changes its class.
    """

    old: type[nnx.Module]
    new: type[nnx.Module]
    inward: Callable[[Any], nnx.Module] | None = None
    outward: Callable[[Any], nnx.Module] | None = None

    def reversed(self) -> "Replacement":
        return Replacement(self.new, self.old, self.outward, self.inward)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy:
    """How to shard one kind of model. "The config" is `model.config`, or the model if it has none.

    Attributes:
      model_class, model_type: what it is found by: the model's class, or its config's `model_type`.
      rules: the rule table, or a function from the config to it. It names the parameters as they
        are once replaced and transformed.
      replacements: of modules, or of the model's own class.
      transforms: path patterns to Transforms, or a function from the config to them.
      checks: functions of the config and the mesh, which return what is wrong or else None.
      family: for a language model that `create`, `load` and `export` are to know.
    """

    model_class: type | None = None
    model_type: str | None = None
    rules: Rules | Callable[[Any], Rules] = dataclasses.field(default_factory=dict)
    replacements: Sequence[Replacement] = ()
    transforms: Mapping[str, Transform] | Callable[[Any], Mapping[str, Transform]] = (
        dataclasses.field(default_factory=dict)
    )
    checks: Sequence[Callable[[Any, Mesh], str | None]] = ()
    family: Family | None = None

    @property
    def name(self) -> str:
        return self.model_type or getattr(self.model_class, "__qualname__", "unnamed")


def table_for(table: Any, config: Any) -> dict[str, Any]:
    """A fresh copy of a policy's rules or transforms."""
    return dict(table(config) if callable(table) else table)


def replace_modules(model: Any, replacements: Sequence[Replacement]) -> Any:
    """A copy of `model` that shares its arrays. Weights that were tied stay so."""
    by_class = {replacement.old: replacement for replacement in replacements}

    def replace(_: Any, node: Any) -> Any:
        if (replacement := by_class.get(type(node))) is None:
            return node
        if replacement.inward:
            return replacement.inward(node)
        object.__setattr__(node, "__class__", replacement.new)
        return node

    return nnx.recursive_map(replace, model) if replacements else model
