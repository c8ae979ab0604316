"""Where the elements of an array are, after transposes, reshapes and broadcasts."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jshard.ir.program import Op
from jshard.recognition.notes import NearMiss


class Piece(NamedTuple):
    """A part of a dimension. Its stride is in the flattened original, and is 0 for a broadcast."""

    size: int
    stride: int


Dim = tuple[Piece, ...]  # the slowest first
Dims = tuple[Dim, ...]


def contiguous(shape: Sequence[int]) -> Dims:
    return tuple(merged([Piece(n, math.prod(shape[i + 1 :]))]) for i, n in enumerate(shape))


def size_of(dim: Dim) -> int:
    return math.prod(piece.size for piece in dim)


def is_broadcast(dim: Dim) -> bool:
    return not any(piece.stride for piece in dim)


def are_apart(pieces: Iterable[Piece]) -> bool:
    """Whether no index of the original is read along two of them."""
    ordered = sorted(pieces, key=lambda piece: piece.stride)
    return all(a.stride * a.size <= b.stride for a, b in itertools.pairwise(ordered))


def merged(pieces: Iterable[Piece]) -> Dim:
    found: list[Piece] = []
    for size, stride in pieces:
        if found and found[-1].stride == size * stride:
            size *= found.pop().size
        found += [Piece(size, stride)] * (size > 1)
    return tuple(found)


def reshaped(dims: Dims, shape: Sequence[int]) -> Dims | None:
    """None if it would cut a piece unevenly."""
    rest, found = list(merged(itertools.chain(*dims))), []
    for size in shape:
        own = []
        while size > 1:
            whole, stride = rest.pop(0)
            taken = min(size, whole)
            if max(size, whole) % taken:
                return None
            own.append(Piece(taken, stride * (whole // taken)))
            rest[:0] = merged([Piece(whole // taken, stride)])
            size //= taken
        found.append(tuple(own))
    return tuple(found)


def moved(dims: Dims, op: Op) -> Dims | None:
    """Those of `op`'s result, if it only rearranges its first operand."""
    shape = op.outputs[0].shape
    if op.name == "transpose":
        return tuple(dims[i] for i in op.params["permutation"])
    if op.name == "broadcast_in_dim":
        kept = dict(zip(op.params["broadcast_dimensions"], dims, strict=True))
        return tuple(kept.get(i) or merged([Piece(n, 0)]) for i, n in enumerate(shape))
    return reshaped(dims, shape) if keeps_order(op) else None


def keeps_order(op: Op) -> bool:
    """Whether its result, flattened, is its operand."""
    if op.name == "reshape":
        return op.params["dimensions"] is None
    is_view = op.name in ("squeeze", "slice", "broadcast_in_dim", "copy")
    return is_view and op.inputs[0].size == op.outputs[0].size


def paired(ours: Dim, theirs: Dim) -> Iterator[tuple[Piece, int]]:
    """One dimension of two arrays: the pieces of the first, each with its stride in the second."""
    a, b = list(ours), list(theirs)
    while a:
        size = min(a[-1].size, b[-1].size)
        if max(a[-1].size, b[-1].size) % size:
            raise NearMiss("layout")
        yield Piece(size, a[-1].stride), b[-1].stride
        for rest in (a, b):
            rest[-1:] = merged([Piece(rest[-1].size // size, rest[-1].stride * size)])


def bounds_of(pieces: Iterable[Piece]) -> list[int]:
    return sorted({end for size, stride in pieces if stride for end in (stride, stride * size)})


def cut(piece: Piece, bounds: Sequence[int]) -> list[Piece]:
    if not piece.stride:
        return [piece]
    inside = [x for x in bounds if piece.stride <= x <= piece.stride * piece.size]
    return [Piece(high // low, low) for low, high in itertools.pairwise(inside)][::-1]


def rearranged(x: jax.Array, have: Dims, want: Dims) -> jax.Array:
    """`x`, whose dimensions are `have`, with others. Broadcasts are dropped or made."""
    flat = [merged(itertools.chain(*dims)) for dims in (have, want)]
    bounds = bounds_of(itertools.chain(*flat))
    before, after = ([y for piece in own for y in cut(piece, bounds)] for own in flat)
    shape = [size_of(dim) for dim in want]
    if before == after:
        return x.reshape(shape)
    x = x.reshape([piece.size for piece in before])
    if len(real := [piece for piece in before if piece.stride]) < len(before):
        x = x[tuple(slice(None) if piece.stride else 0 for piece in before)]
    x = x.transpose([real.index(piece) for piece in after if piece.stride])
    x = x.reshape([piece.size if piece.stride else 1 for piece in after])
    return jnp.broadcast_to(x, [piece.size for piece in after]).reshape(shape)


def taken(x: jax.Array, want: Dims) -> jax.Array:
    """A view of `x`, which is the original."""
    return rearranged(x, contiguous(x.shape), want)
