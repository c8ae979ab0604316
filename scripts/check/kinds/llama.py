"""A small Llama's train step, made as `jshard train` makes it."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

import jshard
import jshard.models
from jshard.hardware.capabilities import default_dtype
from jshard.step.xla_options import jit_step


class Llama:
    def __init__(
        self, mesh: Mesh, tx: optax.GradientTransformation, options: dict[str, Any], **settings: Any
    ) -> None:
        """`options` are for `models.create`, and change llama-tiny. `settings` are the plan's."""
        self._tx = tx
        self._create = functools.partial(jshard.models.create, "llama-tiny", **options)
        model = jax.eval_shape(self._create)
        self._vocabulary, dtype = model.config.vocabulary, default_dtype(mesh.devices.flat[0])
        rules, settings = jshard.models.rules(model), {"compute_dtype": dtype, **settings}
        self.plan = plan = jshard.make_plan(self._create, mesh, rules, **settings)
        self.step = jit_step(jshard.make_train_step(jshard.models.loss, tx, plan), plan)

    def abstract_state(self) -> jshard.TrainState:
        return jshard.abstract_state(self._create, self._tx, self.plan)

    def initial_state(self) -> jshard.TrainState:
        return jshard.init_state(self._create, self._tx, self.plan)

    def batch(self, sequences_each: int, length: int, seed: int = 0) -> dict[str, Any]:
        """Random tokens, the same in every process."""
        shape = (sequences_each * self.plan.axes.batch_shards, length)
        tokens = np.random.default_rng(seed).integers(self._vocabulary, size=shape, dtype=np.int32)
        return {"tokens": tokens}
