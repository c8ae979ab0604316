"""What the families' rule tables share."""

from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jshard.models.layers.config import Config
from jshard.sharding.axes import Axes

# Megatron's layout, with the residual stream split by sequence between the matmuls.
ACTIVATION_RULES = {
    "@residual": P("data", "model", None),  # batch, seq, width
    "@hidden": P("data", None, None),  # what the column-parallel matmuls read
    "@heads": P("data", None, "model", None),  # batch, seq, heads, head_dim
    "@mlp": P("data", None, "model"),
    "@logits": P("data", None, "model"),
}


def vocabulary_rules(config: Config) -> dict[str, P]:
    head = {} if config.tied else {"lm_head/kernel": P(None, "model")}
    return {"embed/embedding": P("model", None), **head}


def check_model_axis(config: Config, mesh: Mesh) -> str | None:
    """Few KV heads are no fault, as they are replicated. A layer that nothing splits is one."""
    axes = Axes.of(mesh)
    size = axes.size(axes.tensor)
    if config.heads % size and config.mlp_width % size:
        return (
            f"{axes.describe(axes.tensor)} divides neither its {config.heads} heads nor its "
            f"MLP's width of {config.mlp_width}, so each device would do all the work. Give those "
            "devices to data"
        )
    return None
