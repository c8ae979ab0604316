"""Load a Hugging Face checkpoint, a tensor at a time, straight into its shards."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.sharding import Mesh, NamedSharding

import jshard
from jshard import ShardingError
from jshard.models import files
from jshard.models.decoder import Config, Decoder
from jshard.models.families import FAMILIES, create, family_of, rules
from jshard.models.family import Tensor, require
from jshard.patterns import fold
from jshard.planner import float_dtype
from jshard.specs import one_layer
from jshard.trees import describe_leaves

_DTYPES = ("F32", "BF16", "F16", "F64")


def load(
    source: files.Source,
    *,
    dtype: Any = "float32",
    mesh: Mesh | None = None,
    plan: jshard.Plan | None = None,
    scan: bool = False,
) -> Decoder:
    """The Llama or GPT-2 in a folder of safetensors, or with that name on the hub.

    With `mesh`, it is laid out by its family's rules and ZeRO 3; with `plan`, as that says.
    """
    dtype = float_dtype("dtype", "float32" if dtype is None else dtype)
    config = read_config(source)
    skeleton = jax.eval_shape(lambda: create(config, scan=scan))
    leaves = describe_leaves(skeleton)
    if plan is None and mesh is not None:
        plan = jshard.make_plan(skeleton, mesh, rules(config))
    if plan is not None:
        plan.flatten(skeleton)
    shardings = jax.tree.leaves(plan.shardings) if plan else [None] * len(leaves)

    table = family_of(config).tensors(config)
    wanted = {leaf.path: _tensors_of(leaf.path, leaf.stacked, table, config) for leaf in leaves}
    # A caller may be tracing, as make_plan does. The weights must stay arrays, not constants.
    with contextlib.ExitStack() as stack, jax.ensure_compile_time_eval():
        stored = _open(source, config, stack)
        _check(source, stored, [t for tensors in wanted.values() for t in tensors])
        arrays = []
        for leaf, sharding in zip(leaves, shardings, strict=True):
            shape = leaf.shape[leaf.stacked :]
            values = (_read(stored, tensor, shape, dtype) for tensor in wanted[leaf.path])
            arrays.append(
                _stack(values, sharding) if leaf.stacked else _put(next(values), sharding)
            )
    return jax.tree.unflatten(jax.tree.structure(skeleton), arrays)


def read_config(source: files.Source) -> Config:
    path = files.require_file(source, "config.json")
    settings = files.read_json(path)
    try:
        require(settings, "quantization_config", None)
        family = FAMILIES[require({"model_type": None, **settings}, "model_type", *FAMILIES)]
        return family.read_config(settings)
    except KeyError as error:
        raise ShardingError(f"Cannot load {source}: config.json lacks {error}.") from error
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise ShardingError(f"Cannot load {source}: in config.json, {error}") from error


def _tensors_of(
    path: str, stacked: bool, table: Mapping[str, Tensor], config: Config
) -> list[Tensor]:
    tensor = table[path.replace("layers/", "layers/*/") if stacked else fold(path)]
    layers = range(config.layers) if stacked else [path.split("/")[1]]
    return [Tensor(tensor.name.format(i), tensor.shape, tensor.convert) for i in layers]


def _open(source: files.Source, config: Config, stack: contextlib.ExitStack) -> dict[str, Any]:
    """Each weight in the checkpoint, unread, by its full name."""
    family, stored = family_of(config), {}
    for path in files.weight_files(source):
        try:
            file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
        except (OSError, safetensors.SafetensorError) as error:
            raise ShardingError(f"Cannot read {path}: {error}. Fetch the file again.") from error
        for name in file.keys():  # noqa: SIM118 (it is not a dict)
            if name.endswith(family.ignored) or (config.tied and name == "lm_head.weight"):
                continue
            is_full = name.startswith((family.prefix, "lm_head."))
            stored[name if is_full else family.prefix + name] = (file, name)
    return stored


def _check(source: files.Source, stored: Mapping[str, Any], wanted: list[Tensor]) -> None:
    shapes = {tensor.name: tensor.shape for tensor in wanted}
    faults = [f"{name} is missing" for name in shapes if name not in stored]
    for name, (file, key) in stored.items():
        header = file.get_slice(key)
        if name not in shapes:
            faults.append(f"{name} is not a weight of this model")
        elif tuple(header.get_shape()) != shapes[name]:
            faults.append(f"{name} has shape {tuple(header.get_shape())}, not {shapes[name]}")
        elif header.get_dtype() not in _DTYPES:
            faults.append(f"{name} is {header.get_dtype()}, not one of {', '.join(_DTYPES)}")
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise ShardingError(
            f"The weights of {source} do not fit its config.json: {'; '.join(faults[:5])}{more}."
        )


def _read(
    stored: Mapping[str, Any], tensor: Tensor, shape: tuple[int, ...], dtype: Any
) -> np.ndarray:
    file, key = stored[tensor.name]
    value = tensor.convert(file.get_tensor(key)).astype(dtype, copy=False)
    if value.ndim != len(shape) or value.shape == shape:  # Heads are a dimension of their own.
        return value.reshape(shape)
    return np.pad(value, [(0, full - size) for full, size in zip(shape, value.shape, strict=True)])


def _put(value: np.ndarray, sharding: NamedSharding | None) -> jax.Array:
    if sharding is None:
        return jnp.asarray(value)
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])


def _stack(layers: Any, sharding: NamedSharding | None) -> jax.Array:
    layer = sharding and NamedSharding(sharding.mesh, one_layer(sharding.spec))
    return _stacker(sharding)([_put(value, layer) for value in layers])


@functools.cache
def _stacker(sharding: NamedSharding | None) -> Any:
    return jax.jit(jnp.stack, out_shardings=sharding)
