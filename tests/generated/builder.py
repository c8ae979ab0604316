"""The seeded choices behind one odd program, and the weights and rules that its blocks ask for."""

import contextlib
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jshard

AXES = ("replica", "data", "model")
MESHES = [(1, 2, 1), (1, 4, 1), (1, 8, 1), (1, 1, 2), (1, 1, 4), (2, 1, 1), (1, 3, 1), (1, 1, 1)]
MESHES += [(1, 2, 2), (2, 2, 1), (2, 1, 2), (2, 2, 2), (1, 2, 4), (1, 4, 2), (1, 2, 3)] * 2


class Builder:
    """A block takes one, and returns a function `(params, x) -> x` on (rows, length, width).

    Unless `is_sharded`, the same seed gives the same program with nothing of jshard's in it.
    """

    def __init__(self, seed, blocks, is_sharded):
        self.random, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self._blocks, self.is_sharded = blocks, is_sharded
        self.params, self.rules, self.frozen, self.stacked = {}, {}, [], []
        self.lines, self._depth = ["sizes"], 0
        self._scans = ()  # the name and length of each scan over stacks that is being built
        self._made = []  # each shareable weight's name, shape, dtype and scans
        self.traits = set()
        sizes = self.pick("mesh", MESHES)
        self.mesh = Mesh(np.array(jax.devices()[: math.prod(sizes)]).reshape(sizes), AXES)
        if self.pick("batch_over_model", [False] * 5 + [True]):
            self.rules[":rows"] = P(("data", "model"))
        shards = math.prod(sizes if self.rules else sizes[:2])
        self.rows = shards * self.pick("examples_a_shard", [1, 2, 2, 3, 4])
        self.length = self.pick("length", [1, 3, 4, 4, 8])
        self.width = self.pick("width", [4, 6, 8, 8, 12])

    def pick(self, name, options):
        choice = self.random.choice(options)
        self.lines[-1] += f" {name}={choice}"
        return choice

    def flag(self, name):
        return self.pick(name, [False, True])

    def section(self, name):
        self.lines.append("  " * self._depth + name)

    def block(self):
        """Any block. The deeper it is, the less likely that it holds others."""
        simple, nesting = self._blocks
        is_nesting = nesting and self.random.random() < (0.55, 0.3, 0.15, 0)[self._depth]
        make = self.random.choice(nesting if is_nesting else simple)
        self.section(make.__name__)
        self._depth += 1
        function = make(self)
        self._depth -= 1
        return function

    def sequence(self, counts=(1, 1, 2)):
        blocks = [self.block() for _ in range(self.random.choice(counts))]

        def run(p, x):
            for block in blocks:
                x = block(p, x)
            return x

        return run

    def array(self, shape, dtype=np.float32, scale=1.0):
        """Numbers that bfloat16 and float16 hold exactly, so that a cast to either changes none."""
        if dtype is bool or jnp.issubdtype(dtype, jnp.integer):
            return self._numbers.integers(0, 2 if dtype is bool else 4, shape).astype(dtype)
        if dtype is np.complex64:
            return (self.array(shape, scale=scale) + 1j * self.array(shape, scale=scale)).astype(
                dtype
            )
        steps = np.clip(np.round(self._numbers.normal(size=shape) * 64), -255, 255)
        return np.asarray(steps / 64 * scale, dtype)

    def weight(self, *shape, dtype=np.float32, scale=0.25, rank=None):
        """The name of a weight, new or shared. `rank` is that of the arrays that it meets."""
        in_scope = [self._scans[:i] for i in range(len(self._scans) + 1)]
        old = [x for x, *kind, scans in self._made if kind == [shape, dtype] and scans in in_scope]
        if old and self.random.random() < 0.3:
            return self.pick("shared", old)
        name, lengths = f"w{len(self.params)}", [length for _, length in self._scans]
        self.lines[-1] += f" {name}"
        self._made.append((name, shape, dtype, self._scans))
        self.params[name] = self.array((*lengths, *shape), dtype, scale)
        is_declared = bool(lengths) and self.random.random() < 0.8
        self.stacked += [name] * is_declared
        if not jnp.issubdtype(dtype, jnp.inexact) or self.random.random() < 0.12:
            self.frozen.append(name)
        if self.random.random() < 0.6:
            self.rules[name] = self.spec(self.params[name].ndim - is_declared)
        if rank and self.random.random() < 0.25:
            role = self.random.choice(["in", "out", "in_grad", "out_grad", "grad"])
            own_rank = self.params[name].ndim - is_declared
            self.rules[f"{name}:{role}"] = self.spec(own_rank if role == "grad" else rank)
        return name

    @contextlib.contextmanager
    def stacking(self, length):
        """Weights made inside are stacks of `length`. Their names are in the list afterwards."""
        before, names = len(self.params), []
        self._scans += ((len(self.lines), length),)
        yield names
        self._scans = self._scans[:-1]
        names += list(self.params)[before:]

    def spec(self, rank):
        dims = [[] for _ in range(rank)]
        for axis, chance in self.random.sample([("model", 0.75), ("data", 0.35)], 2):
            if dims and self.random.random() < chance:
                self.random.choice(dims).append(axis)
        return P(*(tuple(dim) if len(dim) > 1 else dim[0] if dim else None for dim in dims))

    def constraint(self, rank, kinds=(None, None, "rule", "own")):
        """A function that may lay an array out: by a rule of the plan, or as a user's code does."""
        kind = self.pick("constraint", kinds)
        if kind is None:
            return lambda x: x
        name, spec = f"h{len(self.rules)}", self.spec(rank)
        self.lines[-1] += f" {spec}"
        if kind == "rule":
            self.rules[f"@{name}"] = spec
        if not self.is_sharded:
            return lambda x: x
        if kind == "rule":
            return lambda x: jshard.constrain(x, name)
        return lambda x: jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))


def wide(x):
    """A weight in float32, whatever the plan casts it to, so that results can be held close."""
    return x.astype(jnp.float32)
