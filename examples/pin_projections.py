"""Pin Llama 3's seven projections as Megatron does, and see what that costs beside the optimum.

It needs no GPU: `python examples/pin_projections.py [sequences in a batch]`. If you know the pinned
plan to be the quicker on your cluster, the last table shows which cost the solver has wrong.
"""

import sys

import jax
import optax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jshard
import jshard.models

PROJECTIONS = {
    "layers/*/attn/q/kernel": P(None, "model", None),  # by column: width, heads, head_dim
    "layers/*/attn/k/kernel": P(None, "model", None),
    "layers/*/attn/v/kernel": P(None, "model", None),
    "layers/*/attn/o/kernel": P("model", None, None),  # by row
    "layers/*/mlp/gate/kernel": P(None, "model"),
    "layers/*/mlp/up/kernel": P(None, "model"),
    "layers/*/mlp/down/kernel": P("model", None),
}


def solve(rows: int, overrides: dict[str, P]) -> jshard.Plan:
    return jshard.solve(
        jshard.models.loss,
        lambda: jshard.models.create("llama3-8b"),
        {"tokens": jax.ShapeDtypeStruct((rows, 8192), "int32")},
        AbstractMesh((8, 8), ("data", "model")),
        tx=optax.adamw(3e-4),
        hardware="h100",
        overrides=overrides,
        compute_dtype="bfloat16",
    )


if __name__ == "__main__":
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 64
    pinned, free = solve(rows, PROJECTIONS), solve(rows, {})
    print(f"{pinned}\n\nThis plan is the pinned one, and the other is the free optimum.\n")
    print(pinned.diff(free))
    cost = pinned.prediction.step_ms / free.prediction.step_ms - 1
    print(f"\nPinning costs {cost:+.1%} of a step, predicted.")
