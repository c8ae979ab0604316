"""A Plan from the JSON of any version."""

import json
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from jshard.sharding.abstract_params import abstract_params
from jshard.sharding.axes import Axes
from jshard.sharding.context_method import check_method
from jshard.sharding.layout import Placement, check_shapes
from jshard.sharding.mesh import describe_sizes
from jshard.sharding.offload import read_offload
from jshard.sharding.plan import Plan
from jshard.sharding.plan.planner import float_dtype, read_state_dtype
from jshard.sharding.plan.saving import FORMAT, VERSION
from jshard.sharding.plan.stages import check_pipeline
from jshard.sharding.prediction import Prediction
from jshard.sharding.rules import Rule
from jshard.utils.errors import ShardingError
from jshard.utils.partition_specs import spec_of
from jshard.utils.trees import Leaf, PyTree


def plan_from_json(
    text: str | bytes, params: PyTree | Callable[[], PyTree], mesh: Mesh | AbstractMesh
) -> Plan:
    """The plan that `Plan.to_json` wrote, for the same parameters on a mesh of the same shape."""
    try:
        saved = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if saved["format"] != FORMAT or saved["version"] not in range(1, VERSION + 1):
            raise ShardingError(
                f"This is {saved['format']!r} version {saved['version']!r}, and this jshard reads "
                f"{FORMAT!r} up to version {VERSION}. Upgrade jshard, or make the plan again."
            )
        return _restore(saved, params, mesh)
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ShardingError(f"This is not a whole saved plan: {error!r}.") from error


def _restore(saved: dict[str, Any], params: PyTree, mesh: Mesh | AbstractMesh) -> Plan:
    if dict(mesh.shape) != saved["mesh"]:
        raise ShardingError(
            f"The plan was made for the mesh {describe_sizes(saved['mesh'])}, not "
            f"{describe_sizes(dict(mesh.shape))}. Use that mesh, or make a new plan."
        )
    axes = Axes.of(mesh, False, **saved["roles"])
    abstract = abstract_params(params, axes)
    axes = axes.with_batch_over(saved.get("row_axes", axes.batch))
    prediction = saved.get("prediction")
    check_method(saved.get("context_method"), axes)
    planned = [(p["path"], tuple(p["shape"])) for p in saved["parameters"]]
    check_shapes([(leaf.path, leaf.shape) for leaf in abstract.leaves], planned)
    plan = Plan(
        axes=axes,
        structure=abstract.structure,
        placements=tuple(map(_placement, saved["parameters"], abstract.leaves)),
        activations=tuple(
            Rule(r["kind"], r["pattern"], spec_of(r["spec"])) for r in saved["activations"]
        ),
        **{name: saved[name] for name in ("zero", "microbatches", "remat", "overlap")},
        **{name: float_dtype(name, saved[name]) for name in ("compute_dtype", "reduce_dtype")},
        context_method=saved.get("context_method"),
        virtual_stages=saved.get("virtual_stages", 1),
        offload=read_offload(saved.get("offload"), saved["remat"]),
        state_dtype=read_state_dtype(saved.get("state_dtype")),
        recognize=saved.get("recognize", True),
        notes=tuple(saved["notes"]),
        optimizer_bytes=saved["optimizer_bytes"],
        prediction=Prediction.from_dict(prediction) if prediction else None,
        statics=abstract.statics,
    )
    check_pipeline(plan)
    return plan


def _placement(saved: dict[str, Any], leaf: Leaf) -> Placement:
    return Placement(
        path=saved["path"],
        shape=tuple(saved["shape"]),
        # A random key's dtype cannot be made from its name.
        dtype=leaf.dtype if str(leaf.dtype) == saved["dtype"] else jnp.dtype(saved["dtype"]),
        stored=spec_of(saved["stored"]),
        used=spec_of(saved["used"]),
        source=saved["source"],
        trainable=saved["trainable"],
        stacked=saved["stacked"],
        tied_to=saved["tied_to"],
        notes=tuple(saved["notes"]),
        fp8=saved.get("fp8", False),
        cast=saved.get("cast"),
        own_dtype=float_dtype("own_dtype", saved.get("own_dtype")),
        is_copy=bool(saved.get("copy")),
        written=None if saved.get("written") is None else spec_of(saved["written"]),
    )
