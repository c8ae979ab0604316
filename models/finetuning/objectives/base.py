"""How records become batches, and the loss, its metrics and its FLOPs."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jshard import Plan
from jshard.data import Dataset, read
from jshard.data.api import make_reader
from jshard.data.preview import first_examples
from jshard.models.finetuning.flags import JobFlags
from jshard.models.layers.config import Config
from jshard.models.layers.decoder import Decoder
from jshard.trainer import Validation

Metrics = Callable[[Decoder], Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Setting:
    """What an objective may need to know of the run."""

    plan: Plan
    batch: int
    first_weights: Callable[[], Decoder]  # It reads them anew, as the plan lays them out.
    seed: int = 0
    epochs: int | None = None
    validation_limit: int | None = None
    out: Path | None = None
    model_identity: Any = None  # JSON values that tell the first weights from any others
    course: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # more for `batches`

    def validation_batches(self, dataset: Dataset) -> Any:
        rows = self.batch // self.plan.microbatches
        return dataset.validation_batches(rows, self.validation_limit)


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """What a run learns. Subclass it, and name the class in `--objective FILE.py:CLASS`.

    Only `loss` must be written. By default the batches are those of `jshard.models.loss`.

    Attributes:
      flags: the command's, as attributes.
      config: the model's.
      reads: which it uses of the flags that only some objectives have. The others are refused.
      learning_rate: the default for a checkpoint's weights.
      lora_learning_rate: the default for LoRA on them.
    """

    flags: JobFlags
    config: Config

    reads: ClassVar[tuple[str, ...]] = ("mask_documents", "lora_dropout")
    learning_rate: ClassVar[float] = 5e-5
    lora_learning_rate: ClassVar[float] = 5e-5

    @abc.abstractmethod
    def loss(self, model: Decoder, batch: Any, key: jax.Array | None = None) -> Any:
        """As `make_train_step` takes it. There is a `key` only if dropout is on."""

    def read(self, data: Any, **options: Any) -> Dataset:
        """Its arguments are those of `jshard.data.read`."""
        return read(data, mask_documents=self.flags.mask_documents, **options)

    def preview(self, data: Any, count: int, **options: Any) -> list[dict[str, Any]]:
        """The first examples, for `--preview`."""
        return first_examples(make_reader(**options), data, count, self.flags.seq)

    def batch_shapes(self, batch: int, seq: int) -> dict[str, Any]:
        """The largest that a batch gets, for `plan` and `inspect`. It has `tokens`."""
        keys = ("tokens", "segments") if self.flags.mask_documents else ("tokens",)
        return dict.fromkeys(keys, jax.ShapeDtypeStruct((batch, seq), jnp.int32))

    def batches(self, dataset: Dataset, setting: Setting) -> Any:
        """Anything that `jshard.trainer.train` takes, such as a function of a step and a state."""
        return dataset.batches(
            setting.batch, seed=setting.seed, epochs=setting.epochs, **setting.course
        )

    def validation(self, dataset: Dataset, setting: Setting) -> Metrics:
        """From the parameters to the metrics on `dataset`. A lower `loss` is better."""
        return Validation(self.loss, setting.plan, setting.validation_batches(dataset))

    def evaluation(self, dataset: Dataset, setting: Setting) -> Metrics:
        """The same for `jshard eval`, which has a model and no run."""
        return self.validation(dataset, setting)

    def flops_per_token(self, plan: Plan, seq: int) -> int:
        """6 N and the token mixers': N has no input embedding, and attention counts whole.

        A frozen weight gets no gradient, so counts 4 times. Of experts, N has those used.
        """
        config, lookups = self.config, ("embed/", "positions/", "lm_head/")
        body = sum(
            (4 + 2 * p.trainable) * round(math.prod(p.shape) * config.share_used(p.path))
            for p in plan.placements
            if not p.path.startswith(lookups) and not p.path.endswith("/scales")
        )
        head = plan.placements[plan.positions["embed/embedding"]]
        mixing = sum(config.mixing_flops(layer, seq) for layer in range(config.layers))
        return body + (4 + 2 * head.trainable) * config.vocabulary * config.width + mixing
