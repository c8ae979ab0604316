"""Muon, told which of a model's weights are hidden matrices, and which way round they are."""

from typing import Any

import jax
import optax
from flax import nnx
from optax.contrib import MuonDimensionNumbers

from jshard import ShardingError
from jshard.models.layers.decoder import Decoder
from jshard.models.lora import owner_of
from jshard.utils.trees import Leaf, PyTree, describe_leaves


def muon(learning_rate: optax.ScalarOrSchedule, **options: Any) -> optax.GradientTransformation:
    """`optax.contrib.muon` for one of jshard's models, or for any tree that holds some.

    Muon updates the matrices of attention and the MLP, with all the heads as one matrix and each
    layer of a stack apart. Adam updates the rest: the embedding, the head, norms, biases, and
    whatever lies outside jshard's models. `options` are optax's. `consistent_rms` defaults to 0.2,
    which lets the two share one learning rate.
    """
    options = {"consistent_rms": 0.2, **options}
    return optax.contrib.muon(learning_rate, muon_weight_dimension_numbers=_matrices, **options)


def _matrices(params: PyTree) -> PyTree:
    """The same tree, with dimension numbers for each hidden matrix and None for any other leaf."""
    found: list[PyTree] = []
    for node in jax.tree.leaves(params, lambda node: isinstance(node, Decoder)):
        is_model = isinstance(node, Decoder)
        found += [_dimensions(node, x) for x in describe_leaves(node)] if is_model else [None]
    if not any(found):
        raise ShardingError(
            "Muon has no matrix to update: nothing that trains is a matrix in the layers of one of "
            "jshard's models. Use AdamW or, for a model of your own, give optax.contrib.muon its "
            "muon_weight_dimension_numbers."
        )
    return jax.tree.unflatten(jax.tree.structure(params), found)


def _dimensions(model: Decoder, leaf: Leaf) -> MuonDimensionNumbers | None:
    dims = tuple(range(leaf.stacked, len(leaf.shape)))
    is_matrix = len(dims) >= 2 and leaf.path.endswith(("/kernel", "/lora/a", "/lora/b"))
    if not (is_matrix and leaf.path.startswith("layers/")):
        return None
    if "/experts/" in leaf.path:  # Each is a matrix of its own.
        dims, inputs = dims[-2:], 1
    elif leaf.path.endswith("/lora/a"):
        inputs = len(dims) - 1
    elif leaf.path.endswith("/lora/b"):
        inputs = 1
    elif isinstance(owner := owner_of(model, leaf.path), nnx.LinearGeneral):
        inputs = len(owner.in_features)
    else:  # Leading dimensions, such as one of experts, count separate matrices.
        dims, inputs = dims[-2:], 1
    return MuonDimensionNumbers(dims[:inputs], dims[inputs:])
