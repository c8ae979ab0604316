"""The model, and its loss with the router's terms."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jshard
from jshard.models.families.llama.model import Block, Llama, LlamaConfig, SwiGLU
from jshard.models.layers.batch import Rows
from jshard.models.layers.decoder import Reading
from jshard.models.layers.linear import Matrix, weight_of
from jshard.models.layers.mixers import Mixing
from jshard.models.layers.projections import add
from jshard.nn import Routing, experts
from jshard.nn.mixture.layout import travels_in_chunks
from jshard.nn.mixture.operation import HEADROOM
from jshard.sharding.scope import current_scope
from jshard.step.losses import MeanWithMetrics
from jshard.utils.errors import require_count


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixtureConfig(LlamaConfig):
    experts: int
    top_k: int
    expert_width: int
    normalize: bool = True  # whether a token's weights add up to 1
    balancing: float = 0.0  # the balancing loss's coefficient
    dense_layers: tuple[int, ...] = ()  # those with a plain MLP, of `mlp_width`

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("experts", "top_k", "expert_width"):
            require_count(name, getattr(self, name))
        if self.top_k > self.experts:
            raise jshard.ShardingError(f"top_k={self.top_k} is more than experts={self.experts}.")

    @property
    def reads_every_token(self) -> bool:
        return True

    def share_used(self, path: str) -> float:
        return self.top_k / self.experts if "/experts/" in path else 1


class Experts(nnx.Module):
    def __init__(self, c: MixtureConfig, rngs: nnx.Rngs) -> None:
        self.gate = Matrix((c.experts, c.width, c.expert_width), rngs)
        self.up = Matrix((c.experts, c.width, c.expert_width), rngs)
        self.down = Matrix((c.experts, c.expert_width, c.width), rngs, (2 * c.layers) ** -0.5)


class Mixture(nnx.Module):
    def __init__(self, c: MixtureConfig, rngs: nnx.Rngs) -> None:
        self.router, self.experts = Matrix((c.width, c.experts), rngs), Experts(c, rngs)
        self.top_k, self.normalize = c.top_k, c.normalize

    def __call__(self, x: jax.Array, **options: Any) -> tuple[jax.Array, Routing]:
        matrices = self.router, self.experts.gate, self.experts.up, self.experts.down
        kernels = map(weight_of, matrices)
        x = jshard.constrain(x, "residual")
        return experts(x, *kernels, top_k=self.top_k, normalize=self.normalize, **options)


class MixtureBlock(Block):
    mlp_type = Mixture


class MixtureOfExperts(Llama):
    block_type = MixtureBlock

    def __init__(self, config: MixtureConfig, rngs: nnx.Rngs, *, scan: bool = False) -> None:
        super().__init__(config, rngs, scan=scan)
        dense = [i for i in config.dense_layers if i < config.layers]
        if scan and dense:
            raise jshard.ShardingError(
                "Only some layers have experts (mlp_only_layers, decoder_sparse_step), so they "
                "cannot be scanned. Leave them unrolled."
            )
        for i in dense:
            self.layers[i].mlp = SwiGLU(config, rngs)

    def gains_from_half_batches(self) -> bool:
        """Wide experts' all-to-alls are too short to pay for adding up two halves' gradients."""
        scope = current_scope()
        return bool(scope and scope.axes.tensor) or travels_in_chunks(self.config.expert_width)

    def features(self, tokens: jax.Array, key: jax.Array | None, reading: Reading) -> jax.Array:
        return self.routed_features(tokens, reading)[0]

    def routed_features(
        self,
        tokens: jax.Array,
        reading: Reading,
        headroom: float = HEADROOM,
        mask: jax.Array | None = None,
    ) -> tuple[jax.Array, Routing]:
        """`features`, and the routing as `[batch, layer with experts, ...]`, of those in `mask`."""
        cos, sin = self.rotation(reading.positions_of(tokens))

        def run(block: Any, carry: Any, mixing: Mixing) -> Any:
            x, mask, history = carry
            if not isinstance(block.mlp, Mixture):
                return block(x, cos, sin, mixing), mask, history
            x = block.attended(x, cos, sin, mixing)
            y, routing = block.mlp(block.mlp_norm(x), mask=mask, headroom=headroom)
            return add(x, y), mask, jax.tree.map(_pushed, history, routing)

        c, x = self.config, self.start(tokens)
        shape = len(tokens), sum(i not in c.dense_layers for i in range(c.layers))
        wide = jnp.promote_types(x.dtype, jnp.float32)
        by_expert, one = jnp.zeros((*shape, c.experts), wide), jnp.zeros(shape, wide)
        if reading.documents is not None:
            mask = (reading.documents >= 0) & (True if mask is None else mask)
        x, _, history = self.run_blocks(
            run, (x, mask, Routing(by_expert, by_expert, one, one)), reading
        )
        return jshard.constrain(self.norm(x), "residual"), history

    def mean_loss(self, rows: Rows, key: jax.Array | None, options: Mapping[str, Any]) -> Any:
        _, reading = self.with_key(key, Reading(rows.documents, positions=rows.positions))
        headroom = options.get("headroom", HEADROOM)
        x, routing = self.routed_features(rows.tokens, reading, headroom, rows.is_text)
        total, count = self.total_loss(x, rows.targets, rows.weights), rows.weights.sum()
        balancing, z = routing.balancing_loss(), routing.z_loss()
        extra = options.get("balancing", self.config.balancing) * balancing
        extra += options.get("z_loss", 0.0) * z
        load = routing.choices.sum(0)
        imbalance = jnp.mean(load.max(1) / jnp.maximum(load.mean(1), 1e-9))
        metrics = {
            "cross_entropy": jshard.Mean(total, count),
            "balancing_loss": jshard.Mean(balancing * count, count),
            "z_loss": jshard.Mean(z * count, count),
            "expert_load": jshard.Sum(load.astype(jnp.int32)),
            "imbalance": jshard.Mean(imbalance * count, count),
        }
        return MeanWithMetrics(total + count * extra, count, metrics)


def _pushed(history: jax.Array, newest: jax.Array) -> jax.Array:
    """A scan's carry keeps its shape, so the layers' entries move through it as through a queue."""
    return jnp.concatenate([history[:, 1:], newest[:, None].astype(history.dtype)], axis=1)
