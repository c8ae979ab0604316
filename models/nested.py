"""The models with a policy that lie inside any other tree, such as a reward model's trunk."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax

from jshard.models.layers.decoder import Decoder
from jshard.models.policy import Policy
from jshard.models.registry import find_policy, known_policy
from jshard.sharding.abstract_params import abstract_params
from jshard.sharding.axes import BATCH_KEY

T = TypeVar("T")


class InnerModel(NamedTuple):
    prefix: str  # of its parameters' paths: empty, or ending in a slash
    model: Any
    policy: Policy

    def prefixed(self, table: Mapping[str, T]) -> dict[str, T]:
        """Activations and the batch have no path, so their keys stay as they are."""
        return {
            key if key.startswith("@") or key == BATCH_KEY else self.prefix + key: value
            for key, value in table.items()
        }


def find_parts(model: Any) -> list[InnerModel]:
    """The outermost first, and at least one. `model` may be a function that builds it."""
    if inspect.isroutine(model) or isinstance(model, functools.partial):
        abstract = abstract_params(model)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in abstract.leaves]
        model = abstract.structure.unflatten(shapes)
    return _parts(model, "") or [InnerModel("", model, find_policy(model))]


def _parts(model: Any, prefix: str) -> list[InnerModel]:
    def is_part(node: Any) -> bool:
        is_known = node is not model and known_policy(node) is not None
        return is_known and any(hasattr(x, "shape") for x in jax.tree.leaves(node))

    inner = []
    for keys, node in jax.tree.leaves_with_path(model, is_part):
        if is_part(node):
            path = jax.tree_util.keystr(keys, simple=True, separator="/")
            inner += _parts(node, f"{prefix}{path}/")
    policy = known_policy(model)
    # A wrapper that keeps its trunk's config is not itself one of that family.
    if policy is None or (inner and policy.family and not isinstance(model, Decoder)):
        return inner
    return [InnerModel(prefix, model, policy), *inner]
