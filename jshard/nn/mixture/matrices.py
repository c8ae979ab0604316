"""The experts' weights, and what one expert computes with them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jshard.nn.mixture.layout import ExpertLayout, Names
from jshard.utils.partition_specs import spec_of

Activation = Callable[..., jax.Array]  # of the gate's result, if there is one, and then of up's
Product = Callable[[jax.Array, jax.Array], jax.Array]


class ExpertMatrix(NamedTuple):
    """A stack of experts' matrices, with more than a kernel: `x @ kernel + x @ a @ b + bias`.

    Attributes:
      kernel: `[experts, inputs, outputs]`.
      bias: `[experts, outputs]`.
      lora: the pair `a`, `[experts, inputs, rank]`, and `b`, `[experts, rank, outputs]`. They are
        never multiplied out, so a frozen kernel gets no gradient.
    """

    kernel: jax.Array
    bias: jax.Array | None = None
    lora: tuple[jax.Array, jax.Array] | None = None


class Matrices(NamedTuple):
    widening: tuple[ExpertMatrix, ...]  # gate and up, or only up
    down: ExpertMatrix  # whose bias is added where the tokens are

    def specs(self, layout: ExpertLayout) -> "Matrices":
        def of(matrix: ExpertMatrix, inputs: Names, outputs: Names) -> ExpertMatrix:
            def spec(*dims: Names) -> PartitionSpec:
                return spec_of([layout.expert, *dims])

            bias = None if matrix.bias is None else spec(outputs)
            lora = matrix.lora and (spec(inputs, ()), spec((), outputs))
            return ExpertMatrix(spec(inputs, outputs), bias, lora)  # type: ignore[arg-type]

        widening = tuple(of(matrix, (), layout.features) for matrix in self.widening)
        return Matrices(widening, of(self.down, layout.features, ()))


def project(matrix: ExpertMatrix, x: jax.Array, product: Product = jnp.matmul) -> jax.Array:
    """To `[..., row, outputs]`, for all of the experts or for one."""
    y = product(x, matrix.kernel)
    if matrix.lora:
        y += product(x, matrix.lora[0]) @ matrix.lora[1]
    return y if matrix.bias is None else y + matrix.bias[..., None, :]


def weighted_hidden(activation: Activation, wide: list[jax.Array], weights: jax.Array) -> jax.Array:
    """Weighted here, a row's result is not needed again by the backward pass."""
    hidden = activation(*(x.astype(weights.dtype) for x in wide))
    return (hidden * weights[..., None]).astype(wide[0].dtype)
