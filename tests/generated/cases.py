"""An odd program with a layout, and its comparison with one step of SGD on one device."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jshard
from tests.generated.builder import Builder, wide
from tests.generated.control_flow import NESTING
from tests.generated.layers import SIMPLE

TX = optax.sgd(1.0)
LOSS_SCALE = 16  # No gradient overflows float16 with it.
# Of a leaf's largest change, by the narrowest dtype that its gradient passes through.
TOLERANCES = {"float32": 1e-4, "complex64": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


class Case:
    def __init__(self, seed, blocks=(SIMPLE, NESTING), is_sharded=True):
        self._twin = lambda: Case(seed, blocks, is_sharded=False)
        b = self._builder = Builder(seed, blocks, is_sharded)
        self._gain = b.weight(b.width)
        b.frozen.clear()
        self._body = b.sequence((1, 1, 2, 2, 3))
        b.section("loss")
        self._is_applied = b.pick("through", ["step"] * 5 + ["apply"]) == "apply"
        self._is_masked = b.flag("masked")
        floats = [name for name, x in b.params.items() if jnp.issubdtype(x.dtype, jnp.floating)]
        self._decayed = b.pick("decayed", [None] * len(floats) * 2 + floats)
        self._reported = b.pick("reported", [None] * len(floats) * 2 + floats)
        self._has_statistics = not self._is_applied and b.pick("statistics", [False, False, True])
        if self._has_statistics:
            b.params["statistics"] = b.array((b.width, b.width), scale=0.25)
            b.rules["statistics"] = b.spec(2)
            b.frozen.append("statistics")
        b.section("plan")
        self._options = {
            "zero": b.pick("zero", [0, 1, 2, 3, 3]),
            "microbatches": 1 if self._is_applied else b.pick("microbatches", [1, 1, 1, 2, 3]),
            "overlap": b.pick("overlap", [True, True, True, False]),
            "compute_dtype": b.pick("compute_dtype", [None] * 10 + ["bfloat16", "float16"]),
            "reduce_dtype": b.pick("reduce_dtype", [None] * 8 + ["float32", "bfloat16"]),
            "remat": b.pick("remat", [None, "none", "matmuls", "full"])
            if any(line.startswith("run_layers") for line in b.lines)
            else None,
        }
        shape = (b.rows * self._options["microbatches"], b.length, b.width)
        self._batch = {
            "x": b.array(shape),
            "y": b.array(shape),
            "phases": b.array(shape, np.complex64),
            "ids": b.array(shape[:2], np.int32) * 2 + b.array(shape[:2], bool),
            "mask": b.array(shape[:2], bool),
        }
        self._trained = [name for name in b.params if name not in b.frozen]

    def __str__(self):
        b = self._builder
        leaves = [
            f"{name}: {x.dtype}{list(x.shape)}"
            + " frozen" * (name in b.frozen)
            + " stacked" * (name in b.stacked)
            for name, x in b.params.items()
        ]
        return "\n".join([*b.lines, f"leaves {', '.join(leaves)}", f"rules {b.rules}"])

    def _loss(self, params, batch):
        """The loss's total and count, the metrics, and the new values of untrained leaves."""
        x, updates = wide(batch["x"]) * (1 + wide(params[self._gain])), {}
        x = self._body({**params, "ids": batch["ids"], "phases": batch["phases"]}, x)
        if self._has_statistics:
            moments = jnp.einsum("rli,rlj->ij", x, x) / x.size
            updates["statistics"] = (params["statistics"] + moments) / 2
            x = x + x @ params["statistics"]
        mask = batch["mask"] if self._is_masked else jnp.ones(x.shape[:2])
        errors = jnp.sum(jnp.sin(x) * wide(batch["y"]), -1)
        if self._decayed:
            errors += jnp.sum(wide(params[self._decayed]) ** 2) / 8
        metrics = {"weight": params[self._reported]} if self._reported else {}
        return jnp.sum(errors * mask), jnp.sum(mask), metrics, updates

    def _expected(self):
        """Plain JAX. Microbatch i has examples i::count, and counts for as much as its mask."""
        params, count = dict(self._builder.params), self._options["microbatches"]

        # A custom gradient need not be linear, so it has to see the same cotangent.
        is_scaled = self._options["compute_dtype"] == "float16" and not self._is_applied
        scale = LOSS_SCALE if is_scaled else 1

        def with_rest(trained, params, batch):
            total, size, *rest = self._loss({**params, **trained}, batch)
            return total / jnp.maximum(size, 1) * scale, (total, size, *rest)

        run = jax.jit(jax.grad(with_rest, has_aux=True))
        trained = {name: _precise(params[name]) for name in self._trained}
        results = []
        for i in range(count):
            batch = {name: x[i::count] for name, x in self._batch.items()}
            gradients, (total, size, metrics, updates) = jax.device_get(run(trained, params, batch))
            gradients = {
                name: g * np.float32(max(size, 1) / scale) for name, g in gradients.items()
            }
            results.append((total, size, gradients, metrics))
            params |= updates
        totals, sizes, gradients, metrics = zip(*results, strict=True)
        size = max(sum(sizes), 1)
        for name in trained:
            params[name] = trained[name] - sum(each[name] for each in gradients) / size
        reported = jax.tree.map(lambda *xs: sum(map(_precise, xs)) / count, *metrics)
        return {"loss": sum(totals) / size, **reported}, params

    def _actual(self):
        b = self._builder
        plan = jshard.make_plan(
            b.params, b.mesh, b.rules, trainable=self._trained, stacked=b.stacked, **self._options
        )
        shapes = jshard.abstract_state(b.params, TX, plan)
        # `init_state` would compile a program of its own.
        state = jshard.TrainState(0, b.params, shapes.opt_state, LOSS_SCALE)
        state = jax.tree.map(
            lambda x, like: jax.device_put(np.asarray(x, like.dtype), like.sharding), state, shapes
        )
        batch = jshard.shard_batch(self._batch, plan)

        def loss(params, batch):
            total, count, metrics, updates = self._loss(params, batch)
            return jshard.Output(jshard.Mean(total, count), metrics, updates)

        def applied(trained, params, batch):
            output = jshard.apply(loss, plan)(params | trained, batch)
            return output.loss.value, {"loss": output.loss.value, **output.metrics}

        @jax.jit
        def by_hand(params, batch):
            trained = {name: params[name] for name in self._trained}
            gradients, metrics = jax.grad(applied, has_aux=True)(trained, params, batch)
            return metrics, params | {name: params[name] - g for name, g in gradients.items()}

        if self._is_applied:
            return by_hand(state.params, batch)
        state, metrics = jax.jit(jshard.make_train_step(loss, TX, plan))(state, batch)
        return metrics, state.params

    def _actual_with_rules_that_fit(self):
        """A block cannot know the rank of the arrays that its weight meets, as under `vmap`."""
        while True:
            try:
                return self._actual()
            except jshard.ShardingError as error:
                misfit = re.match(r"The rule (\w+:\w+) = .* has \d+ entries", str(error))
                if not misfit:
                    raise
                del self._builder.rules[misfit[1]]

    def check(self):
        expected_metrics, expected = self._twin()._expected()
        with warnings.catch_warnings():
            warnings.simplefilter("error", np.exceptions.ComplexWarning)
            metrics, params = jax.device_get(self._actual_with_rules_that_fit())
        for name, x in expected_metrics.items():
            np.testing.assert_allclose(_precise(metrics[name]), x, 2e-5, 2e-5, False, name)
        before = self._builder.params
        changes = {
            name: _largest(_precise(x) - _precise(before[name])) for name, x in expected.items()
        }
        for name, x in expected.items():
            dtypes = [before[name].dtype.name]
            if name in self._trained and not np.iscomplexobj(x):
                dtypes += [self._options["compute_dtype"], self._options["reduce_dtype"]]
            tolerance = max(TOLERANCES.get(dtype, 0) for dtype in dtypes)
            # Terms that cancel leave the rounding of their own size, which others' changes show.
            error = tolerance * (changes[name] + max(changes.values()) / 10) + 1e-6
            rounding = TOLERANCES.get(params[name].dtype.name, 0) / 4 * (params[name].itemsize == 2)
            np.testing.assert_allclose(
                _precise(params[name]), _precise(x), rounding, error, False, name
            )


def _precise(x):
    return np.asarray(x, np.complex64 if np.iscomplexobj(x) else np.float32)


def _largest(x):
    return float(np.max(np.abs(x), initial=0))
