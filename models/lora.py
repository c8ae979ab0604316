"""LoRA: a frozen model, with a trained low-rank update beside some of its matrices."""

import functools
import math
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from jshard import ShardingError
from jshard.models.layers.decoder import Decoder
from jshard.models.layers.linear import Adapter, Buffer, Dense, Frozen, Matrix, lora_of, weight_of
from jshard.models.layers.stacks import any_layer, layers_of
from jshard.models.places import module_of, tensors_of
from jshard.sharding.plan.planner import float_dtype
from jshard.utils.current_mesh import no_mesh
from jshard.utils.errors import nearest, require_count
from jshard.utils.partition_specs import dims_of, spec_of
from jshard.utils.patterns import matches
from jshard.utils.runtime.dispatch import paced
from jshard.utils.selection import select
from jshard.utils.trees import Leaf, describe_leaves, is_variable

LAYERS, ALL_LINEAR, DEFAULT_RANK = "layers/**/kernel", "all-linear", 16


@no_mesh()
def add_lora(
    model: Decoder,
    targets: str | Iterable[str] = LAYERS,
    *,
    rank: int = DEFAULT_RANK,
    alpha: float | None = None,
    dtype: Any = None,
    seed: int = 0,
    train: str | Iterable[str] = (),
    tokens: Iterable[int] = (),
    dropout: float = 0.0,
) -> Decoder:
    """A frozen copy of `model` that adds `alpha / rank * a @ b` to each matrix in `targets`.

    `b` starts at zero, so it computes what `model` does. `alpha` defaults to twice the rank. The
    frozen weights are cast to `dtype`, which should be the compute dtype: no step casts them.
    `train` names weights that are not frozen. The rows of `tokens`, such as new ones, train in the
    embedding and the head, unless one of the other two options covers that table. `dropout` is
    the rate for the input of each projection's adapter, which applies where the model has a key.

    A target is a path's pattern, or PEFT's name, such as "q_proj" or "all-linear". A pattern
    reaches experts or a router only if it says so, as in "layers/**/experts/*/kernel".
    """
    if not isinstance(model, Decoder):
        raise ShardingError(
            f"add_lora takes one of jshard's models, not a {type(model).__name__}. In your own, "
            "use nnx.LoRA and name its weights in make_plan's trainable=."
        )
    require_count("rank", rank)
    if alpha is not None and not 0 < alpha < math.inf:
        raise ShardingError(f"alpha={alpha} must be a positive number.")
    if has_lora(model):
        raise ShardingError(
            "This model has LoRA already. Export it, which merges that, and load it."
        )
    chosen, dtype = _select(model, targets), float_dtype("dtype", dtype)
    if not 0 <= dropout < 1:
        raise ShardingError(f"dropout={dropout} must be at least 0 and below 1.")
    if dropout and (
        whole_use := [x for x in chosen if isinstance(owner_of(model, x.path), Matrix)]
    ):
        raise ShardingError(
            f"LoRA on {any_layer(whole_use[0])} cannot have dropout, as in PEFT. Leave out one."
        )
    whole, tokens = select("train", train, describe_leaves(model)), sorted(set(map(int, tokens)))
    if not all(0 <= token < model.config.vocabulary for token in tokens):
        raise ShardingError(f"tokens= must be within the vocabulary of {model.config.vocabulary}.")
    frozen = freeze(model, dtype, whole)
    for path in model.unpadded_shapes if tokens else ():
        if path not in whole and all(leaf.path != path for leaf in chosen):
            owner_of(frozen, path).lora = adapter_of_rows(model, tokens, path, dtype)
    for leaf in chosen:
        a, b = paced(_initial(model, leaf, rank, seed))
        scale, owner = (alpha or 2 * rank) / rank, owner_of(frozen, leaf.path)
        rate = float(dropout) if isinstance(owner, Dense) else 0.0
        owner.lora = Adapter(a, b, scale, stacked=leaf.stacked, dropout=rate)
    return frozen


def adapter_of_rows(model: Decoder, tokens: list[int], path: str, dtype: Any) -> Adapter:
    """LoRA in which one factor only picks these tokens, and so is not trained."""
    picks = jax.nn.one_hot(jnp.array(tokens), model.config.padded_vocabulary, dtype=dtype or "f4")
    rows = jnp.zeros((len(tokens), model.config.width))
    is_table = path.endswith("/embedding")
    adapter = Adapter(*(picks.T, rows) if is_table else (rows.T, picks), 1.0, stacked=False)
    name, adapter.tokens = "a" if is_table else "b", tuple(tokens)
    setattr(adapter, name, Frozen(getattr(adapter, name)[...]))
    return adapter


def freeze(model: Decoder, dtype: Any, trained: Collection[str]) -> Decoder:
    """A copy in which only the paths in `trained` train, in float32. The rest are in `dtype`."""

    def convert(keys: Any, variable: nnx.Variable[Any]) -> nnx.Variable[Any]:
        if not isinstance(variable, nnx.Param | Frozen):
            return variable
        value, path = (
            variable.get_raw_value(),
            jax.tree_util.keystr(keys, simple=True, separator="/"),
        )
        is_trained, is_integers = path in trained, jnp.issubdtype(value.dtype, jnp.integer)
        if is_trained and (is_integers or path.endswith("/scales")):
            raise ShardingError(f"{path} is quantized, so it cannot train. Give it LoRA instead.")
        if is_integers:
            return variable
        wanted = jnp.promote_types(value.dtype, jnp.float32) if is_trained else dtype
        value = value if wanted is None else paced(value.astype(wanted))
        return (nnx.Param if is_trained else Frozen)(value, **variable.get_metadata())

    return jax.tree.map_with_path(convert, model, is_leaf=is_variable)


def without_lora(model: Decoder) -> Decoder:
    """A copy with the same variables, and no adapters."""
    copy = jax.tree.map(lambda x: x, model, is_leaf=is_variable)
    for leaf, _ in _adapted(copy):
        del owner_of(copy, leaf.path).lora
    return copy


def merged(model: Decoder) -> Decoder:
    """A copy with its adapters added to its weights, and nothing frozen or quantized."""
    copy = jax.tree.map(lambda x: x, model)
    for leaf in matrices_of(copy):
        owner, (*_, name) = owner_of(copy, leaf.path), leaf.path.split("/")
        if parts := [x for x in ("lora", "scales") if hasattr(owner, x)]:
            getattr(owner, name).set_raw_value(paced(_merged_weight(owner, leaf.stacked)))
        for part in parts:
            delattr(owner, part)
    return jax.tree.map(
        lambda x: x if isinstance(x, Buffer) else nnx.Param(x.get_raw_value(), **x.get_metadata()),
        copy,
        is_leaf=is_variable,
    )


@functools.partial(jax.jit, static_argnums=1)
def _merged_weight(owner: Any, is_stack: bool) -> jax.Array:
    def widen(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32 if x.dtype.itemsize < 4 else x.dtype)

    wide = jax.tree.map(widen, owner)
    return jax.vmap(weight_of)(wide) if is_stack else weight_of(wide)


def rules_beside(model: Decoder, table: Mapping[str, PartitionSpec]) -> dict[str, PartitionSpec]:
    """LoRA's `a` is split as its weight's inputs are, `b` as its outputs, and scales as it is."""
    rules = {}
    for leaf in matrices_of(model):
        specs = (s for key, s in table.items() if matches(key, leaf.path, stacked=leaf.stacked))
        dims = dims_of(next(specs, PartitionSpec()), len(leaf.shape) - leaf.stacked)
        owner = any_layer(leaf).rpartition("/")[0]
        if hasattr(owner_of(model, leaf.path), "scales"):
            rules[f"{owner}/scales"] = spec_of(dims)
        if adapter := adapter_of(model, leaf):
            inputs, experts = adapter.a.ndim - leaf.stacked - 1, expert_dims(model, leaf)
            rules[f"{owner}/lora/a"] = spec_of([*dims[:inputs], ()])
            rules[f"{owner}/lora/b"] = spec_of([*dims[:experts], (), *dims[inputs:]])
    return rules


def adapter_of(model: Decoder, leaf: Leaf) -> Adapter | None:
    is_matrix = leaf.path.endswith(("/kernel", "/embedding"))
    return lora_of(owner_of(model, leaf.path)) if is_matrix else None


def has_lora(model: Decoder) -> bool:
    return bool(_adapted(model))


def matrices_of(model: Decoder) -> list[Leaf]:
    """The weights that can have LoRA."""
    return [
        leaf
        for leaf in describe_leaves(model)
        if leaf.path.endswith(("/kernel", "/embedding"))
        and isinstance(owner_of(model, leaf.path), Dense | Matrix | nnx.Embed)
    ]


def input_dims(model: Decoder, leaf: Leaf) -> int:
    module = owner_of(model, leaf.path)
    return len(module.in_features) if isinstance(module, Dense) else 1


def expert_dims(model: Decoder, leaf: Leaf) -> int:
    """1 for a stack of experts, each of which has factors of its own, and otherwise 0."""
    is_matrix = isinstance(owner_of(model, leaf.path), Matrix)
    return len(leaf.shape) - leaf.stacked - 2 if is_matrix else 0


def is_beside_weight(path: str) -> bool:
    """Whether it is LoRA's or a quantized matrix's, which a checkpoint has no tensor for."""
    return path.endswith(("/lora/a", "/lora/b", "/scales"))


def _adapted(model: Decoder) -> list[tuple[Leaf, Adapter]]:
    return [(x, adapter) for x in describe_leaves(model) if (adapter := adapter_of(model, x))]


def owner_of(model: Decoder, path: str) -> Any:
    def child(node: Any, name: str) -> Any:
        return node[int(name)] if name.isdecimal() else getattr(node, name)

    return functools.reduce(child, path.split("/")[:-1], model)


def _select(model: Decoder, targets: str | Iterable[str]) -> list[Leaf]:
    matrices, chosen = matrices_of(model), {}
    for target in [targets] if isinstance(targets, str) else list(targets) or [""]:
        is_pattern = not target or "/" in target or "*" in target
        for each in [target] if is_pattern else target.split(","):
            found = (_by_pattern if is_pattern else _by_name)(model, matrices, each.strip())
            chosen.update({leaf.path: leaf for leaf in found})
    return list(chosen.values())


def _by_pattern(model: Decoder, matrices: list[Leaf], pattern: str) -> list[Leaf]:
    def is_within_reach(leaf: Leaf) -> bool:
        named = {"experts", "router"} & set(leaf.path.split("/")) & set(pattern.split("/"))
        return bool(named) or not isinstance(owner_of(model, leaf.path), Matrix)

    found = [x for x in matrices if matches(pattern, x.path, stacked=x.stacked)]
    if found := list(filter(is_within_reach, found)):
        return found
    raise ShardingError(
        f"The LoRA target {pattern!r} matches no matrix. The nearest paths are "
        f"{nearest(pattern, map(any_layer, matrices))}."
    )


def _by_name(model: Decoder, matrices: list[Leaf], name: str) -> list[Leaf]:
    """As in PEFT, experts that the hub stores as modules answer to those modules' names too."""
    tensors, found, known = tensors_of(matrices, model.config), [], {ALL_LINEAR}
    for leaf in matrices:
        is_named = []
        for i, tensor in zip(layers_of(leaf, model.config) or [0], tensors[leaf.path], strict=True):
            names = [tensor.pieces()[0].name, (tensor.otherwise or tensor).name.format(i)]
            names += map(module_of, tuple(names))
            known.update(x.rpartition(".")[2] for x in names[2:])
            is_linear = tensor.otherwise or isinstance(owner_of(model, leaf.path), Dense)
            is_all = name == ALL_LINEAR and is_linear and leaf.path.startswith("layers/")
            is_named.append(is_all or any(f".{x}".endswith(f".{name}") for x in names))
        if any(is_named) and not all(is_named):
            raise ShardingError(
                f"The LoRA target {name!r} names only some layers of {leaf.path}, a stack."
            )
        found += [leaf] if any(is_named) else []
    if not found:
        raise ShardingError(
            f"The LoRA target {name!r} matches no matrix. The nearest names are "
            f"{nearest(name, known)}, and the nearest paths "
            f"{nearest(name, map(any_layer, matrices))}."
        )
    return found


def _initial(model: Decoder, leaf: Leaf, rank: int, seed: int) -> tuple[jax.Array, jax.Array]:
    """The same for a layer whether or not it is stacked."""
    stack, shape = leaf.shape[: leaf.stacked], leaf.shape[leaf.stacked :]
    experts = expert_dims(model, leaf)
    split = experts + input_dims(model, leaf)
    key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(any_layer(leaf).encode()))
    # A table may serve as the head too, whose input is its width.
    bound = (
        math.prod(shape[1:] if leaf.path.endswith("embedding") else shape[experts:split]) ** -0.5
    )

    def draw(layer: Any) -> jax.Array:
        return bound * jax.random.uniform(
            jax.random.fold_in(key, layer), (*shape[:split], rank), minval=-1
        )

    layers = layers_of(leaf, model.config) or [0]
    a = jax.vmap(draw)(jnp.array(layers)) if stack else draw(layers[0])
    return a, jnp.zeros((*stack, *shape[:experts], rank, *shape[split:]))
