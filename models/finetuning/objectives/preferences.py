"""DPO (Rafailov et al., 2023), with the sigmoid loss."""

import contextlib
import dataclasses
import hashlib
import json
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard import Mean, Output, Plan, ShardingError
from jshard.data.examples import Shape
from jshard.data.pairs import pair_reader, read_pairs
from jshard.data.preview import first_examples
from jshard.models.finetuning.objectives.base import Metrics, Setting
from jshard.models.finetuning.objectives.reference import (
    WithReference,
    as_bits,
    on_host,
    row_shapes,
)
from jshard.models.layers.branches import by_text
from jshard.models.layers.decoder import Decoder
from jshard.models.scoring import scores, with_perplexity
from jshard.trainer import Validation
from jshard.utils.files import disk
from jshard.utils.log import log
from jshard.utils.runtime import processes, watchdog
from jshard.utils.text import counted

BETA = 0.1
KEPT_VERSION = 1  # of the reference's log-probabilities in a run's folder


@dataclasses.dataclass(frozen=True)
class Preferences(WithReference):
    reads = ("beta", "max_tokens")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.flags.beta == 0:
            raise ShardingError("With --beta 0, DPO learns nothing. Give a positive one.")

    def loss(self, model: Decoder, batch: Any, key: jax.Array | None = None) -> Output:
        gains = self.sums(model, batch) - self.reference(model, batch, self.sums)
        chosen, rejected = (self.flags.beta or BETA) * gains.T
        margin = chosen - rejected
        each = {"margin": margin, "accuracy": margin > 0}
        each |= {"chosen_reward": chosen, "rejected_reward": rejected}
        metrics = {name: _over_pairs(x, batch) for name, x in each.items()}
        return Output(_over_pairs(-jax.nn.log_sigmoid(margin), batch), metrics)

    def sums(self, model: Decoder, batch: Any) -> jax.Array:
        """The log-probability of each pair's two answers."""
        return by_text(self.log_probs(model, batch), batch["branches"]).sum(-1)

    def read(self, data: Any, **options: Any) -> Any:
        return read_pairs(data, max_tokens=self.flags.max_tokens, **options)

    def preview(self, data: Any, count: int, **options: Any) -> list[dict[str, Any]]:
        return first_examples(pair_reader(data, **options), data, 2 * count, self.flags.seq)

    def batch_shapes(self, batch: int, seq: int) -> dict[str, Any]:
        shape = Shape(seq + min(self.flags.max_tokens or seq, seq), 2, seq)
        return row_shapes(
            batch, shape, **({} if self.is_reference_in_step else {"reference": (2,)})
        )

    def batches(self, dataset: Any, setting: Setting) -> Any:
        return super().batches(self._with_reference(dataset, setting, "reference"), setting)

    def validation(self, dataset: Any, setting: Setting) -> Metrics:
        pairs = self._with_reference(dataset, setting, "validation-reference")
        return super().validation(pairs, setting)

    def evaluation(self, dataset: Any, setting: Setting) -> Metrics:
        """With no reference: the chosen answers' loss, and how often they are the likelier."""

        def measured(model: Decoder, batch: Any) -> Output:
            is_chosen = jnp.arange(batch["mask"].shape[1]) <= batch["branches"][:, :1].max(-1)
            found = scores(model, batch | {"mask": batch["mask"] & is_chosen})
            chosen, rejected = self.sums(model, batch).T
            each = {"preferred": chosen > rejected, "margin": chosen - rejected}
            own = {name: _over_pairs(x, batch) for name, x in each.items()}
            return Output(found.loss, {**(found.metrics or {}), **own})

        batches = setting.validation_batches(dataset.fitted(setting.plan.axes))
        over_batches = Validation(measured, setting.plan, batches)
        return lambda model: (found := over_batches(model)) | with_perplexity(found)

    def flops_per_token(self, plan: Plan, seq: int) -> int:
        return super().flops_per_token(plan, seq) * (2 + self.is_reference_in_step) // 2

    def _with_reference(self, dataset: Any, setting: Setting, name: str) -> Any:
        pairs = dataset.fitted(setting.plan.axes)
        if self.is_reference_in_step:
            return pairs
        whose = [
            KEPT_VERSION,
            pairs.digest,
            setting.model_identity,
            str(setting.plan.compute_dtype),
        ]
        key = hashlib.sha256(json.dumps([*whose, self.flags.fp8]).encode()).hexdigest()
        path = setting.out and setting.out / f"{name}.npz"
        kept = _read_kept(path, key) if path else None
        if not all(processes.gather(kept is not None)):
            kept = self._reference_sums(pairs, setting)
            if path:
                processes.on_first(lambda: _keep(path, key, kept))
        return pairs.with_column("reference", as_bits(kept))

    def _reference_sums(self, pairs: Any, setting: Setting) -> np.ndarray:
        log(f"Computing the reference's log-probabilities of {counted(len(pairs), 'pair')}.")
        with watchdog.computing():
            model, sums, found = setting.first_weights(), on_host(self.sums, setting.plan), []
        for batch in pairs.validation_batches(setting.batch // setting.plan.microbatches):
            found.append(sums(model, batch))
            watchdog.note_progress()
        return np.concatenate(found)[: len(pairs)]


def _over_pairs(x: jax.Array, batch: Any) -> Mean:
    """Rows with no target fill a last batch."""
    is_pair = batch["mask"].any(1)
    return Mean(jnp.where(is_pair, x.astype(jnp.float32), 0).sum(), is_pair.sum())


def _read_kept(path: Path, key: str) -> np.ndarray | None:
    faults = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
    with contextlib.suppress(*faults), path.open("rb") as file, np.load(file) as stored:
        return stored["log_probs"] if stored["key"] == key else None
    return None


def _keep(path: Path, key: str, sums: Any) -> None:
    with disk.explained(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with disk.replacing(path) as file:
            np.savez(file, version=KEPT_VERSION, key=key, log_probs=sums)
