"""Load a checkpoint a tensor at a time, each process reading only its own devices' slices."""

import concurrent.futures
import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

import jshard
from jshard import ShardingError
from jshard.models.creation import create, rules
from jshard.models.family import Tensor
from jshard.models.hub.config import read_config
from jshard.models.hub.safetensors_files import Stored
from jshard.models.hub.stored import are_equal, check_tensors, find_tensors
from jshard.models.layers.config import Config
from jshard.models.layers.decoder import Decoder, Origin
from jshard.models.layers.linear import buffer_paths
from jshard.models.lora import is_beside_weight
from jshard.models.places import tensors_of
from jshard.models.quantizing import quantize as quantized_model
from jshard.models.quantizing import quantized, quantized_matrices
from jshard.sharding.layout import check_shapes
from jshard.sharding.plan.planner import float_dtype
from jshard.sharding.specs import one_layer
from jshard.utils.current_mesh import no_mesh
from jshard.utils.files import hub as files
from jshard.utils.runtime.dispatch import paced
from jshard.utils.trees import Leaf, describe_leaves

_HEAD = "lm_head.weight"
_BLOCK_BYTES = 2**20


@no_mesh()
def load_checkpoint(
    source: files.Source,
    *,
    dtype: Any = "float32",
    mesh: Mesh | None = None,
    plan: jshard.Plan | None = None,
    scan: bool = False,
    quantize: str | None = None,
) -> Decoder:
    """`jshard.models.load`, of a folder of safetensors or a name on the hub."""
    dtype = float_dtype("dtype", "float32" if dtype is None else dtype)
    config = read_config(source)
    skeleton = jax.eval_shape(lambda: create(config, scan=scan))
    leaves = describe_leaves(skeleton)
    dims = {x.path: dim for x, dim in quantized_matrices(skeleton, quantize)} if quantize else {}
    form = (
        jax.eval_shape(lambda x: quantized_model(x, quantize), skeleton) if quantize else skeleton
    )
    if plan is None and mesh is not None:
        plan = jshard.make_plan(form, mesh, rules(form))
    shardings = _shardings(plan, leaves) if plan else {}

    contents, buffers = find_tensors(source, config), buffer_paths(skeleton)
    found = contents.weights
    wanted = tensors_of(leaves, config, found)
    if config.tied and _HEAD in found:
        _tie(source, config, found, wanted["embed/embedding"][0].name)
    check_tensors(source, found, [y for xs in wanted.values() for x in xs for y in x.pieces()])
    arrays = {}
    # A caller may be tracing, as make_plan does. The weights must stay arrays, not constants.
    with jax.ensure_compile_time_eval():
        for leaf in leaves:
            shape, sharding = leaf.shape[leaf.stacked :], shardings.get(leaf.path)
            if leaf.stacked and sharding:
                sharding = NamedSharding(sharding.mesh, one_layer(sharding.spec))
            own = leaf.dtype if leaf.path in buffers or leaf.path in dims else dtype
            layers: Iterable[Any] = (
                [_place(found, x, shape, own, sharding)] for x in wanted[leaf.path]
            )
            if quantize and leaf.path in dims:
                layers = (paced(quantized(x, quantize, dims[leaf.path], dtype)) for [x] in layers)
            paths = leaf.path, f"{leaf.path.removesuffix('kernel')}scales"
            for path, parts in zip(paths, zip(*layers, strict=True), strict=False):
                arrays[path] = paced(_joiner(leaf.stacked, shardings.get(path))(parts))
    in_order = [arrays[x.path] for x in describe_leaves(form)]
    model = jax.tree.unflatten(jax.tree.structure(form), in_order)
    model.origin = Origin(files.absolute(source), contents.spellings)
    return model


def _shardings(plan: jshard.Plan, leaves: list[Leaf]) -> dict[str, NamedSharding]:
    """The plan may be for this model with LoRA added."""
    own = [(p.path, p.shape) for p in plan.placements if not is_beside_weight(p.path)]
    check_shapes([(x.path, x.shape) for x in leaves], own)
    return {p.path: plan.axes.sharding(p.stored) for p in plan.placements}


def _tie(source: files.Source, config: Config, found: dict[str, Stored], table: str) -> None:
    """A tied weight may be stored under either of its names, or under both."""
    head = found.pop(_HEAD)
    if not are_equal(found.setdefault(table, head), head):
        raise ShardingError(
            f"In {source}, tie_word_embeddings is true, but {_HEAD} differs from {table}. Set it "
            "to false in config.json to use both."
        )


def _place(
    found: dict[str, Stored], tensor: Tensor, shape: tuple[int, ...], dtype: Any, sharding: Any
) -> jax.Array:
    def read(index: Any) -> np.ndarray:
        if not tensor.parts:
            return read_slice(found[tensor.name], tensor, shape, dtype, index)
        pieces = tensor.pieces()[index[0]]
        return np.stack([read_slice(found[x.name], x, shape[1:], dtype, index[1:]) for x in pieces])

    if sharding is None:
        return jax.device_put(read((slice(None),) * len(shape))).block_until_ready()
    # Waited for, or the slices of many tensors could queue up on their way to the devices.
    return jax.make_array_from_callback(shape, sharding, read).block_until_ready()


def read_slice(
    stored: Stored,
    tensor: Tensor,
    shape: tuple[int, ...],
    dtype: Any,
    index: Iterable[slice] | None,
) -> np.ndarray:
    """A copy of one shard of the parameter, whose padding is zeros."""
    bounds = [slice(*each.indices(n)) for each, n in zip(index or (), shape, strict=True)]
    experts = slice(None)
    if stored.is_quantized and len(shape) == len(stored.shape) == 3:  # Only its own are widened.
        experts, count = bounds[0], bounds[0].stop - bounds[0].start
        bounds[0], shape = slice(0, count), (count, *shape[1:])

    def cut(whole: np.ndarray) -> np.ndarray:
        view = tensor.inward(whole)
        # Heads are a dimension of their own.
        return (view.reshape(shape) if view.size == math.prod(shape) else view)[tuple(bounds)]

    part = cut(stored.map(experts)) if stored.is_quantized else stored.view(cut)
    shard = np.zeros([each.stop - each.start for each in bounds], dtype)
    _copy(part, shard[tuple(map(slice, part.shape))])
    return shard


def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """A few stored rows to a thread: NumPy transposes slowly, and more so beyond the cache."""
    rows = int(np.argmax(source.strides))
    count = max(1, min(source.shape[rows], source.nbytes // _BLOCK_BYTES))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        blocks = (np.array_split(x, count, axis=rows) for x in (target, source))
        list(pool.map(functools.partial(np.copyto, casting="unsafe"), *blocks))


@functools.cache
def _joiner(is_stack: bool, sharding: NamedSharding | None) -> Any:
    if is_stack:
        return jax.jit(jnp.stack, out_shardings=sharding)
    return lambda parts: jax.device_put(parts[0], sharding)
