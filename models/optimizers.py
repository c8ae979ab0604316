"""Muon, told which of a model's weights are hidden matrices, and which way round they are."""

import functools
import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import PartitionSpec
from optax.contrib import MuonDimensionNumbers

from jshard import ShardingError
from jshard.models.layers.decoder import Decoder
from jshard.models.lora import owner_of
from jshard.sharding.scope import current_scope
from jshard.step.whole_matrices import on_whole_matrices
from jshard.utils.trees import Leaf, PyTree, describe_leaves, leaves_with_paths


def muon(learning_rate: optax.ScalarOrSchedule, **options: Any) -> optax.GradientTransformation:
    """`optax.contrib.muon` for one of jshard's models, or for any tree that holds some.

    Muon updates the matrices of attention and the MLP, with all the heads as one matrix and each
    layer of a stack apart. Adam updates the rest: the embedding, the head, norms, biases, and
    whatever lies outside jshard's models. `options` are optax's. `consistent_rms` defaults to 0.2,
    which lets the two share one learning rate.

    In a plan's step each matrix is orthogonalised once, on one device, and in bfloat16 if that is
    the compute dtype. With `adaptive`, `preconditioning` or `ns_coeffs`, optax does it as written.
    """
    options = {"consistent_rms": 0.2, **options}
    whole = optax.contrib.muon(learning_rate, muon_weight_dimension_numbers=_matrices, **options)
    if options.keys() & {"adaptive", "preconditioning", "ns_coeffs"}:
        return whole
    given = inspect.signature(optax.contrib.muon).bind(learning_rate, **options)
    given.apply_defaults()
    return _in_parts(types.SimpleNamespace(**given.arguments))


def _in_parts(own: Any) -> optax.GradientTransformation:
    """The state has the form of optax's, which checkpoints hold."""
    first = optax.contrib.scale_by_muon(mu_dtype=own.mu_dtype)

    def orthogonalise(gradients: PyTree, state: Any, _: PyTree = None) -> tuple[PyTree, Any]:
        count = optax.safe_increment(state.count)
        mu = optax.tree.update_moment(gradients, state.mu, own.beta, 1)
        direction = optax.tree.bias_correction(mu, own.beta, count + own.nesterov)
        if own.nesterov:
            now = optax.tree.bias_correction(gradients, own.beta, count)
            direction = optax.incremental_update(direction, now, own.beta)
        directions = _orthogonalised(direction, own.ns_coeffs, own.ns_steps, own.eps)
        return directions, state._replace(count=count, mu=optax.tree.cast(mu, own.mu_dtype))

    def by_shape(x: jax.Array, dims: MuonDimensionNumbers) -> jax.Array:
        inputs, outputs = (math.prod(x.shape[i] for i in each) for each in dims)
        if own.consistent_rms is None:
            return x * math.sqrt(max(1, outputs / inputs))
        return x * (math.sqrt(max(inputs, outputs)) * own.consistent_rms)

    hidden = optax.chain(
        optax.GradientTransformation(first.init, orthogonalise),
        optax.stateless(lambda updates, _: jax.tree.map(by_shape, updates, _matrices(updates))),
        optax.add_decayed_weights(own.weight_decay, own.weight_decay_mask),
        optax.scale_by_learning_rate(own.learning_rate),
    )
    rate = own.learning_rate if own.adam_learning_rate is None else own.adam_learning_rate
    adam = own.adam_b1, own.adam_b2, own.eps, own.adam_eps_root, own.mu_dtype, own.adam_weight_decay

    def labels(params: PyTree) -> PyTree:
        return jax.tree.map(lambda _, dims: "muon" if dims else "adam", params, _matrices(params))

    rest = optax.adamw(rate, *adam, nesterov=own.nesterov)
    return optax.partition({"muon": hidden, "adam": rest}, labels)


def _is_dims(node: Any) -> bool:
    return hasattr(node, "reduction_axis")


def _orthogonalised(tree: PyTree, coefficients: Any, steps: Any, eps: Any) -> PyTree:
    paths, arrays = zip(*leaves_with_paths(tree), strict=True)
    structure, scope = jax.tree.structure(tree), current_scope()
    inputs = [dims.reduction_axis for dims in jax.tree.leaves(_matrices(tree), is_leaf=_is_dims)]

    @functools.cache
    def function(rank: int) -> Callable[[jax.Array], jax.Array]:
        def run(x: jax.Array) -> jax.Array:
            matrices = x.reshape(len(x), math.prod(x.shape[1 : 1 + rank]), -1)
            return _newton_schulz(matrices, coefficients, steps, eps).reshape(x.shape)

        return run

    functions, counting = [function(len(x)) for x in inputs], [x[0] for x in inputs]
    if scope is None:
        each = zip(functions, arrays, counting, strict=True)
        found = [f(x.reshape(-1, *x.shape[n:])).reshape(x.shape) for f, x, n in each]
        return jax.tree.unflatten(structure, found)
    narrow = [x.astype(jnp.bfloat16) if scope.compute_dtype == jnp.bfloat16 else x for x in arrays]
    specs = [scope.stored.get(path, PartitionSpec()) for path in paths]
    found = on_whole_matrices(functions, narrow, specs, counting, scope.axes)
    return jax.tree.unflatten(
        structure, (y.astype(x.dtype) for x, y in zip(arrays, found, strict=True))
    )


def _newton_schulz(x: jax.Array, coefficients: Any, steps: Any, eps: Any) -> jax.Array:
    """Bring the singular values of each of `[count, rows, columns]` near 1."""
    if x.shape[1] > x.shape[2]:
        return _newton_schulz(x.mT, coefficients, steps, eps).mT
    (a, b, c), wide = coefficients, x.astype(jnp.promote_types(x.dtype, jnp.float32))
    x = (wide / (jnp.linalg.norm(wide, axis=(1, 2), keepdims=True) + eps)).astype(x.dtype)

    def iterate(_: Any, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * (gram @ gram)) @ x

    return jax.lax.fori_loop(0, steps, iterate, x)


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
