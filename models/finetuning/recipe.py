"""The model that the flags describe: a preset or a checkpoint, grown and with LoRA if asked."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

import jshard
from jshard import ShardingError
from jshard.data.tokens.tokenizer import as_tokenizer
from jshard.models.context import extended_config
from jshard.models.creation import create
from jshard.models.families.llama.rope_scaling import Yarn
from jshard.models.finetuning.flags import JobFlags
from jshard.models.hub import read_config
from jshard.models.hub.adapter_config import read_adapter_config
from jshard.models.hub.adapter_loading import adapter_weights, load_adapter
from jshard.models.hub.config import read_initializer_range
from jshard.models.hub.loading import load_checkpoint
from jshard.models.hub.untrained_tokens import untrained_tokens
from jshard.models.layers.config import Config
from jshard.models.layers.decoder import Decoder
from jshard.models.layers.linear import initialization
from jshard.models.lora import DEFAULT_RANK, LAYERS, add_lora
from jshard.models.quantizing import quantize
from jshard.models.registry import PRESETS
from jshard.models.vocabulary import grow_vocabulary
from jshard.utils.errors import nearest
from jshard.utils.files import disk
from jshard.utils.files.disk import as_path
from jshard.utils.files.hub import find_file, weight_files
from jshard.utils.patterns import matches

_SAMPLES, _SAMPLE_BYTES = 64, 2**14


@dataclasses.dataclass(frozen=True)
class Start:
    """The weights that a model begins with: a checkpoint's, or with none, random ones."""

    config: Config
    checkpoint: str | None  # which also has the settings and the tokenizer's files

    @property
    def is_random(self) -> bool:
        return self.checkpoint is None

    @property
    def lasts(self) -> bool:
        """Whether they can be had again, so that a run need not save those that it freezes."""
        return not self.is_random

    @property
    def notes(self) -> dict[str, Any]:
        """For a run's record."""
        return {}

    def tokenizer(self) -> Any:
        return self.checkpoint or "bytes"

    def create(self, **options: Any) -> Decoder:
        """With random weights."""
        return create(self.config, **options)

    def load(self, **options: Any) -> Decoder:
        assert self.checkpoint
        return load_checkpoint(self.checkpoint, **options)

    def identity(self) -> str:
        """A folder is known by samples of its weights, so that it can be moved but not swapped."""
        if not self.checkpoint or not as_path(self.checkpoint).is_dir():
            return self.checkpoint or "random"
        digest = hashlib.sha256()
        for path in weight_files(self.checkpoint):
            with disk.explained(f"read {path}"), disk.open_small(path) as file:
                size = path.stat().st_size
                for i in range(_SAMPLES):
                    file.seek(size * i // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class FromScratch(Start):
    """A checkpoint's settings and tokenizer, with weights drawn as transformers draws them."""

    deviation: float

    @property
    def is_random(self) -> bool:
        return True

    def tokenizer(self) -> Any:
        """A config alone is like a preset."""
        folder = as_path(self.checkpoint or "")
        is_alone = folder.is_dir() and not any(folder.glob("tokenizer*"))
        return "bytes" if is_alone else self.checkpoint

    def create(self, **options: Any) -> Decoder:
        with initialization(self.deviation, scales_residuals=self.config.model_type == "gpt2"):
            return super().create(**options)

    def identity(self) -> str:
        return "random"


@dataclasses.dataclass(frozen=True)
class Recipe:
    flags: JobFlags
    start: Start
    vocabulary: int  # once it has grown
    dtype: str  # of the weights that LoRA freezes
    seed: int
    begun: Mapping[str, Any] | None = None  # what a run's record says of its model
    untrained: tuple[int, ...] = ()  # tokens that the data has and the checkpoint never learned

    @property
    def base(self) -> Config:
        return self.start.config

    @property
    def has_lora(self) -> bool:
        return bool(self.flags.adapter or lora_options(self.flags, self.dtype))

    @functools.cached_property
    def config(self) -> Config:
        """An adapter may have resized the vocabulary, or untied the head."""
        if self.flags.adapter:
            return jax.eval_shape(self.create).config
        return self._extended(dataclasses.replace(self.base, vocabulary=self.vocabulary))

    @functools.cached_property
    def has_dropout(self) -> bool:
        in_adapter = self.flags.adapter and read_adapter_config(self.flags.adapter).dropout
        return bool(self.config.dropouts or self.flags.lora_dropout or in_adapter)

    @property
    def tokens(self) -> list[int]:
        """Those whose rows train beside LoRA. Frozen, they would stay like each other."""
        if self.begun:
            return (self.begun.get("LoRA") or {}).get("tokens", [])
        return [*self.untrained, *range(self.base.vocabulary, self.vocabulary)]

    def create(self) -> Decoder:
        """With the base's weights random."""
        model = self.start.create(seed=self.seed, scan=self.flags.scan, vocabulary=self.vocabulary)
        return self._adapted(self._quantized(model, self.dtype), self.dtype)

    def load(self, plan: jshard.Plan, dtype: Any) -> Decoder:
        """With the checkpoint's weights, in `dtype`."""
        # The plan is for the tables as they will be, which may not be as they are stored.
        layout: Any = {"plan": plan} if self.config == self.base else {"mesh": plan.mesh}
        model = self.start.load(dtype=dtype, **self._form, **layout)
        if self.vocabulary > self.base.vocabulary:
            model = grow_vocabulary(model, self.vocabulary)
        return self._adapted(model, dtype)

    def first_params(self, plan: jshard.Plan) -> Any:
        """As `init_state` takes them."""
        if self.start.is_random:
            return self.create
        return self.load(plan, self.dtype if self.has_lora else plan.state_dtype or "float32")

    def identity(self) -> dict[str, Any]:
        """What a resumed run must have the same of, but for the first weights."""
        fields = dataclasses.asdict(self.config).items()
        architecture = {name: x for name, x in fields if not name.endswith("dropout")}
        form = {"LoRA": self._lora_identity(), "--quantize": self.flags.quantize}
        return json.loads(json.dumps(architecture)) | form

    @property
    def _form(self) -> dict[str, Any]:
        return {"scan": self.flags.scan, "quantize": self.flags.quantize}

    def _quantized(self, model: Decoder, dtype: Any) -> Decoder:
        return quantize(model, self.flags.quantize, dtype=dtype) if self.flags.quantize else model

    def _lora_identity(self) -> dict[str, Any] | None:
        if not self.flags.adapter:
            lora = lora_options(self.flags, self.dtype)
            return lora and lora | ({"tokens": self.tokens} if self.tokens else {})
        path = adapter_weights(self.flags.adapter)
        with disk.explained(f"read {path}"), path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return {"adapter": digest[:16], "dtype": self.dtype}

    def _adapted(self, model: Decoder, dtype: Any) -> Decoder:
        if self.flags.extend_context:
            model = jax.tree.map(lambda x: x, model)
            model.config = self._extended(model.config)
        if self.flags.adapter:
            return load_adapter(model, self.flags.adapter, dtype=dtype)
        if (lora := lora_options(self.flags, dtype)) is None:
            return model
        grown = list(model.unpadded_shapes) if self.vocabulary > self.base.vocabulary else []
        if both := [x for x in grown if any(matches(target, x) for target in lora["targets"])]:
            raise ShardingError(
                f"With --grow-vocabulary, the new rows of {both[0]} train. Drop its --lora."
            )
        # A run whose record names no tokens began with the grown tables whole.
        whole = [] if self.tokens else grown
        lora |= {"seed": self.seed, "dropout": self.flags.lora_dropout or 0.0}
        return add_lora(model, **lora, train=whole, tokens=self.tokens)

    def _extended(self, config: Config) -> Config:
        """A run keeps the stretch that it began with."""
        if not self.flags.extend_context:
            return config
        extended: Any = extended_config(config, self.flags.extend_context)
        begun = self.begun if self.begun and self.begun["context"] == extended.context else {}
        if not isinstance(extended.rope_scaling, Yarn) or not begun.get("rope_scaling"):
            return extended
        own = {name: begun["rope_scaling"].get(name) for name in ("factor", "attention_factor")}
        scaling = dataclasses.replace(extended.rope_scaling, **own)
        return dataclasses.replace(extended, rope_scaling=scaling)


def make_recipe(
    flags: JobFlags,
    dtype: str,
    start: Start,
    *,
    seed: int = 0,
    tokenizer: str | None = None,
    begun: Mapping[str, Any] | None = None,
    markup: Iterable[int] = (),
) -> Recipe:
    """--grow-vocabulary grows it as the run was `begun`, or else to the size of `tokenizer`.

    `markup` has the tokens that end and part the data's texts. LoRA holds its base in `dtype`, or
    in that of the run.
    """
    base, vocabulary = start.config, begun["vocabulary"] if begun else None
    dtype = ((begun or {}).get("LoRA") or {}).get("dtype", dtype)
    if flags.adapter and (lora_options(flags, dtype) or flags.grow_vocabulary):
        raise ShardingError(
            "--adapter has its own targets, rank, alpha and vocabulary. Drop --grow-vocabulary and "
            "the --lora flags, or merge it into the model first with jshard export."
        )
    if flags.quantize and flags.fp8:
        raise ShardingError(
            "--fp8 is for matrices of floats, and --quantize leaves none. Drop one."
        )
    if flags.grow_vocabulary and vocabulary is None:
        if tokenizer is None and start.is_random:
            raise ShardingError("--grow-vocabulary needs a --tokenizer to grow a preset for.")
        vocabulary = as_tokenizer(tokenizer or start.tokenizer()).size
    size = max(base.vocabulary, vocabulary or 0) if flags.grow_vocabulary else base.vocabulary
    untrained: Iterable[int] = ()
    if lora_options(flags, dtype) and not begun and start.checkpoint and start.lasts:
        untrained = untrained_tokens(start.checkpoint, base, markup)
    return Recipe(flags, start, size, dtype, seed, begun, tuple(untrained))


def tokenizer_of_adapter(adapter: str | None) -> str | None:
    """An adapter that was saved with a tokenizer was trained with it."""
    return adapter if adapter and find_file(adapter, "tokenizer.json") else None


def lora_options(flags: JobFlags, dtype: Any) -> dict[str, Any] | None:
    """For `add_lora`, if any flag asks for it."""
    if (flags.lora_rank, flags.lora_alpha, flags.lora_dropout) == (None,) * 3 and not flags.lora:
        return None
    rank = flags.lora_rank or DEFAULT_RANK
    alpha = 2 * rank if flags.lora_alpha is None else flags.lora_alpha
    return {
        "targets": list(flags.lora or [LAYERS]),
        "rank": rank,
        "alpha": alpha,
        "dtype": str(dtype),
    }


def preset_or_checkpoint(flags: JobFlags) -> Start:
    if flags.model in PRESETS:
        config = PRESETS[flags.model]
        return Start(dataclasses.replace(config, layers=flags.layers or config.layers), None)
    if flags.from_scratch and (file := as_path(flags.model)).name == "config.json":
        flags = dataclasses.replace(flags, model=disk.absolute(file.parent))
    if "/" not in flags.model and not Path(flags.model).is_dir():
        raise ShardingError(
            f"--model {flags.model} is not a preset, a folder or a hub name (owner/model). "
            f"The nearest presets are {nearest(flags.model, PRESETS)}."
        )
    if flags.layers:
        raise ShardingError("--layers cuts only a preset. Leave it out for a checkpoint.")
    if is_adapter_folder(flags.model):
        raise ShardingError(
            f"{flags.model} is an adapter. Give it as --adapter, and its base as --model."
        )
    if flags.from_scratch:
        deviation = read_initializer_range(flags.model)
        return FromScratch(read_config(flags.model), flags.model, deviation)
    return Start(read_config(flags.model), flags.model)


def is_adapter_folder(source: str) -> bool:
    folder = as_path(source)
    return (folder / "adapter_config.json").is_file() and not (folder / "config.json").exists()
