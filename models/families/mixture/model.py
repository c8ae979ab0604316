"""The model, and its loss with the router's terms."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jshard
from jshard.models.families.llama.model import Block, Llama, LlamaConfig, SwiGLU, own_rotation
from jshard.models.layers.batch import Rows
from jshard.models.layers.decoder import Reading
from jshard.models.layers.linear import (
    Buffer,
    Matrix,
    bias_of,
    dense,
    weight_of,
    zeros_unless_configured,
)
from jshard.models.layers.mixers import Mixing
from jshard.models.layers.projections import add
from jshard.models.layers.stacks import layers_of
from jshard.nn import Routing, rebalanced, route, routed_experts
from jshard.nn.mixture.layout import travels_in_chunks
from jshard.nn.mixture.operation import HEADROOM
from jshard.nn.mixture.routing import check_counts, router_logits
from jshard.sharding.scope import current_scope
from jshard.step.losses import MeanWithMetrics
from jshard.utils.errors import require_count, require_positive
from jshard.utils.trees import describe_leaves

BIAS_RATE = 1e-3  # DeepSeek-V3's


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixtureConfig(LlamaConfig):
    experts: int
    top_k: int
    expert_width: int
    normalize: bool = True  # whether a token's weights add up to 1
    balancing: float = 0.0  # the balancing loss's coefficient
    dense_layers: tuple[int, ...] = ()  # those with a plain MLP, of `mlp_width`
    shared_width: int = 0  # of an expert that every token gets
    shared_gate: bool = False  # whether a sigmoid of the token weights that one
    sigmoid_router: bool = False  # DeepSeek's, which has a balancing bias, and may have groups
    groups: int = 1
    top_groups: int = 1
    routed_scale: float = 1.0  # of the router's weights
    expert_bias: bool = False  # in the experts' matrices and the router's

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.experts, self.top_k, self.expert_width) == (0, 0, 0):  # A family's dense model.
            return
        for name in ("experts", "top_k", "expert_width"):
            require_count(name, getattr(self, name))
        check_counts(self.experts, self.top_k, self.groups, self.top_groups)
        require_positive("routed_scale", self.routed_scale)

    @property
    def routed_layers(self) -> list[int]:
        return [i for i in range(self.layers) if self.has_experts(i)]

    def has_experts(self, layer: int) -> bool:
        return bool(self.experts) and layer not in self.dense_layers

    def options_of(self, layer: int) -> dict[str, Hashable]:
        return {} if self.has_experts(layer) else {"mlp_type": SwiGLU}

    @property
    def reads_every_token(self) -> bool:
        return bool(self.experts)

    def share_used(self, path: str) -> float:
        return self.top_k / self.experts if "/experts/" in path else 1


class Experts(nnx.Module):
    def __init__(self, c: MixtureConfig, rngs: nnx.Rngs) -> None:
        matrix = functools.partial(Matrix, rngs=rngs, bias=c.expert_bias)
        self.gate = matrix((c.experts, c.width, c.expert_width))
        self.up = matrix((c.experts, c.width, c.expert_width))
        self.down = matrix((c.experts, c.expert_width, c.width), scale=(2 * c.layers) ** -0.5)

    def __call__(
        self, x: jax.Array, chosen: jax.Array, weights: jax.Array, **options: Any
    ) -> jax.Array:
        matrices = (each.for_experts() for each in (self.gate, self.up, self.down))
        return routed_experts(x, chosen, weights, *matrices, **options)


class Router(Matrix):
    def __init__(self, c: MixtureConfig, rngs: nnx.Rngs) -> None:
        super().__init__((c.width, c.experts), rngs, bias=c.expert_bias)
        if c.expert_bias:
            self.bias = nnx.Param(zeros_unless_configured(c.experts, rngs))
        self.top_k, self.normalize, self.scale = c.top_k, c.normalize, c.routed_scale
        self.groups, self.top_groups = c.groups, c.top_groups
        if c.sigmoid_router:
            self.balancing_bias = Buffer(jnp.zeros(c.experts))

    def __call__(
        self, x: jax.Array, mask: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, Routing]:
        logits, bias = router_logits(x, weight_of(self)), bias_of(self)
        options: Any = {"groups": self.groups, "top_groups": self.top_groups, "mask": mask}
        if hasattr(self, "balancing_bias"):
            options |= {"score": "sigmoid", "bias": self.balancing_bias[...]}
        logits = logits if bias is None else logits + bias
        chosen, weights, routing = route(
            logits, top_k=self.top_k, normalize=self.normalize, **options
        )
        return chosen, self.scale * weights, routing


class Mixture(nnx.Module):
    experts_type: ClassVar[Any] = Experts

    def __init__(self, c: MixtureConfig, rngs: nnx.Rngs) -> None:
        self.router, self.experts = Router(c, rngs), self.experts_type(c, rngs)
        if c.shared_width:
            self.shared = SwiGLU(dataclasses.replace(c, mlp_width=c.shared_width), rngs)
        if c.shared_gate:
            self.shared_gate = dense(c.width, 1, rngs)

    def __call__(
        self, x: jax.Array, mask: jax.Array | None = None, **options: Any
    ) -> tuple[jax.Array, Routing]:
        x = jshard.constrain(x, "residual")
        chosen, weights, routing = self.router(x, mask)
        y = self.experts(x, chosen, weights, **options)
        if hasattr(self, "shared"):
            weight = jax.nn.sigmoid(self.shared_gate(x)) if hasattr(self, "shared_gate") else 1
            y += weight * self.shared(x)
        return y, routing


class MixtureBlock(Block):
    mlp_type = Mixture

    def __call__(self, x: Any, cos: Any, sin: Any, mixing: Mixing) -> Any:
        return self.routed(x, cos, sin, mixing)[0]

    def routed(self, x: Any, cos: Any, sin: Any, mixing: Mixing, **options: Any) -> Any:
        """Its result, and what its router did if it has one."""
        x = self.attended(x, cos, sin, mixing)
        if not isinstance(self.mlp, Mixture):
            return add(x, self.mlp(self.mlp_norm(x))), None
        y, routing = self.mlp(self.mlp_norm(x), **options)
        return add(x, y), routing


class MixtureOfExperts(Llama):
    block_type: ClassVar[Any] = MixtureBlock

    def gains_from_half_batches(self) -> bool:
        """Wide experts' all-to-alls are too short to pay for adding up two halves' gradients."""
        scope = current_scope()
        return bool(scope and scope.axes.tensor) or travels_in_chunks(self.config.expert_width)

    def features(self, tokens: jax.Array, key: jax.Array | None, reading: Reading) -> jax.Array:
        if not self.config.routed_layers:
            return super().features(tokens, key, reading)
        return self.routed_features(tokens, reading)[0]

    def routed_features(
        self,
        tokens: jax.Array,
        reading: Reading,
        headroom: float = HEADROOM,
        mask: jax.Array | None = None,
    ) -> tuple[jax.Array, Routing]:
        """`features`, and the routing as `[layer with experts, batch, ...]`, of those in `mask`."""
        c, tables = self.config, self.rotation(reading.positions_of(tokens))

        def run(block: MixtureBlock, carry: Any, mixing: Mixing) -> Any:
            (x, mask), rotation = carry, own_rotation(mixing, tables)
            x, routing = block.routed(x, *rotation, mixing, mask=mask, headroom=headroom)
            return (x, mask), routing or _no_routing(jax.tree.leaves(x)[0], c.experts)

        if reading.documents is not None:
            mask = (reading.documents >= 0) & (True if mask is None else mask)
        (x, _), routing = self.run_blocks(run, (self.start(tokens), mask), reading, has_aux=True)
        if len(c.routed_layers) < c.layers:
            routing = jax.tree.map(lambda y: y[np.array(c.routed_layers)], routing)
        return self.finish(x), routing

    def mean_loss(
        self, rows: Rows, key: jax.Array | None, z_loss: float, options: Mapping[str, Any]
    ) -> jshard.Mean:
        if not self.config.routed_layers:
            return super().mean_loss(rows, key, z_loss, options)
        _, reading = self.with_key(key, Reading(rows.documents, positions=rows.positions))
        headroom = options.get("headroom", HEADROOM)
        x, routing = self.routed_features(rows.tokens, reading, headroom, rows.is_text)
        (total, metrics), count = self.total_loss(x, rows, key, z_loss), rows.weights.sum()
        balancing, z = routing.balancing_loss(), routing.z_loss()
        extra = options.get("balancing", self.config.balancing) * balancing
        extra += options.get("z_loss", 0.0) * z
        load = routing.choices.sum(1)
        imbalance = jnp.mean(load.max(1) / jnp.maximum(load.mean(1), 1e-9))
        metrics |= {
            "balancing_loss": jshard.Mean(balancing * count, count),
            "z_loss": jshard.Mean(z * count, count),
            "expert_load": jshard.Sum(load.astype(jnp.int32)),
            "imbalance": jshard.Mean(imbalance * count, count),
        }
        updates = self._bias_updates(load.astype(jnp.int32), options.get("bias_rate"))
        return MeanWithMetrics(total + count * extra, count, metrics, updates)

    def _bias_updates(self, load: jax.Array, rate: float | None) -> dict[str, jshard.AfterStep]:
        c, found = self.config, {}
        if rate is not None and not c.sigmoid_router:
            raise jshard.ShardingError(
                f"bias_rate is for a router with a balancing bias, and {c.model_type}'s has none."
            )
        if not c.sigmoid_router or rate == 0:
            return {}
        update = _rebalancing(BIAS_RATE if rate is None else require_positive("bias_rate", rate))
        for leaf in describe_leaves(self):
            if leaf.path.endswith("/balancing_bias"):
                rows = np.searchsorted(c.routed_layers, layers_of(leaf, c))
                found[leaf.path] = jshard.AfterStep(load[rows].reshape(leaf.shape), update)
        return found


@functools.cache  # It is part of a pytree's structure, so must be the same in every trace.
def _rebalancing(rate: float) -> Any:
    return functools.partial(rebalanced, rate=rate)


def _no_routing(x: jax.Array, experts: int) -> Routing:
    wide = jnp.promote_types(x.dtype, jnp.float32)
    by_expert, one = jnp.zeros((len(x), experts), wide), jnp.zeros(len(x), wide)
    return Routing(by_expert, by_expert, one, one)
