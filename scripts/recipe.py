"""The model that the flags describe: a preset or a checkpoint, grown and with LoRA if asked."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

import jshard
import jshard.models
from jshard import ShardingError
from jshard.data.tokens.tokenizer import load_tokenizer
from jshard.models.context import extended_config
from jshard.models.families.llama.rope_scaling import Yarn
from jshard.models.hub import read_config
from jshard.models.hub.adapter_config import read_adapter_config
from jshard.models.hub.adapter_loading import adapter_weights
from jshard.models.hub.untrained_tokens import untrained_tokens
from jshard.models.layers.decoder import Config, Decoder
from jshard.models.lora import DEFAULT_RANK, LAYERS
from jshard.scripts.flags import JobFlags
from jshard.utils.errors import nearest
from jshard.utils.files import disk
from jshard.utils.files.hub import find_file
from jshard.utils.patterns import matches


@dataclasses.dataclass(frozen=True)
class Recipe:
    flags: JobFlags
    base: Config  # of the preset or the checkpoint
    vocabulary: int  # once it has grown
    dtype: str  # of the weights that LoRA freezes
    seed: int
    begun: Mapping[str, Any] | None = None  # what a run's record says of its model
    untrained: tuple[int, ...] = ()  # tokens that the data has and the checkpoint never learned

    @property
    def is_preset(self) -> bool:
        return self.flags.model in jshard.models.PRESETS

    @property
    def has_lora(self) -> bool:
        return bool(self.flags.adapter or lora_options(self.flags, self.dtype))

    @functools.cached_property
    def config(self) -> Config:
        """An adapter may have resized the vocabulary, or untied the head."""
        if self.flags.adapter:
            return jax.eval_shape(self.create).config
        return self._extended(dataclasses.replace(self.base, vocabulary=self.vocabulary))

    @property
    def tokens(self) -> list[int]:
        """Those whose rows train beside LoRA. Frozen, they would stay like each other."""
        if self.begun:
            return (self.begun.get("LoRA") or {}).get("tokens", [])
        return [*self.untrained, *range(self.base.vocabulary, self.vocabulary)]

    def create(self, scan: bool = False) -> Decoder:
        """With the base's weights random. It is scanned if either `scan` or the flags say so."""
        model = jshard.models.create(
            self.base, seed=self.seed, scan=scan or self.flags.scan, vocabulary=self.vocabulary
        )
        return self._adapted(model, self.dtype)

    def load(self, plan: jshard.Plan, dtype: Any) -> Decoder:
        """With the checkpoint's weights, in `dtype`."""
        # The plan is for the tables as they will be, which may not be as they are stored.
        layout: Any = {"plan": plan} if self.config == self.base else {"mesh": plan.mesh}
        model = jshard.models.load(self.flags.model, dtype=dtype, scan=self.flags.scan, **layout)
        if self.vocabulary > self.base.vocabulary:
            model = jshard.models.grow_vocabulary(model, self.vocabulary)
        return self._adapted(model, dtype)

    def lora_identity(self) -> dict[str, Any] | None:
        """What a resumed run must have the same of."""
        if not self.flags.adapter:
            lora = lora_options(self.flags, self.dtype)
            return lora and lora | ({"tokens": self.tokens} if self.tokens else {})
        path = adapter_weights(self.flags.adapter)
        with disk.explained(f"read {path}"), path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return {"adapter": digest[:16], "dtype": self.dtype}

    def unused_dropout(self) -> dict[str, Any]:
        """The rates, by field, that the checkpoint and the adapter ask for in vain."""
        rates: dict[str, Any] = {}
        if self.flags.adapter:
            settings = read_adapter_config(self.flags.adapter).settings
            rates |= {name: x for name, x in settings.items() if name == "lora_dropout" and x}
        return rates

    def _adapted(self, model: Decoder, dtype: Any) -> Decoder:
        if self.flags.extend_context:
            model = jax.tree.map(lambda x: x, model)
            model.config = self._extended(model.config)
        if self.flags.adapter:
            return jshard.models.load_adapter(model, self.flags.adapter, dtype=dtype)
        if (lora := lora_options(self.flags, dtype)) is None:
            return model
        grown = list(model.unpadded_shapes) if self.vocabulary > self.base.vocabulary else []
        if both := [x for x in grown if any(matches(target, x) for target in lora["targets"])]:
            raise ShardingError(
                f"With --grow-vocabulary, the new rows of {both[0]} train. Drop its --lora."
            )
        # A run whose record names no tokens began with the grown tables whole.
        whole = [] if self.tokens else grown
        return jshard.models.add_lora(
            model, **lora, seed=self.seed, train=whole, tokens=self.tokens
        )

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
    base, vocabulary = _base_config(flags), begun["vocabulary"] if begun else None
    dtype = ((begun or {}).get("LoRA") or {}).get("dtype", dtype)
    if flags.adapter and (lora_options(flags, dtype) or flags.grow_vocabulary):
        raise ShardingError(
            "--adapter has its own targets, rank, alpha and vocabulary. Drop --grow-vocabulary and "
            "the --lora flags, or merge it into the model first with jshard export."
        )
    if flags.grow_vocabulary and vocabulary is None:
        if tokenizer is None and flags.model in jshard.models.PRESETS:
            raise ShardingError("--grow-vocabulary needs a --tokenizer to grow a preset for.")
        vocabulary = load_tokenizer(tokenizer or flags.model).size
    size = max(base.vocabulary, vocabulary or 0) if flags.grow_vocabulary else base.vocabulary
    is_new_lora = (
        lora_options(flags, dtype) and not begun and flags.model not in jshard.models.PRESETS
    )
    untrained = untrained_tokens(flags.model, base, markup) if is_new_lora else ()
    return Recipe(flags, base, size, dtype, seed, begun, tuple(untrained))


def model_config(flags: JobFlags, tokenizer: str | None) -> Config:
    """It needs no device and no weights."""
    return make_recipe(flags, "float32", tokenizer=tokenizer).config


def default_tokenizer(flags: JobFlags) -> str:
    own = "bytes" if flags.model in jshard.models.PRESETS else flags.model
    return tokenizer_of_adapter(flags.adapter) or own


def tokenizer_of_adapter(adapter: str | None) -> str | None:
    """An adapter that was saved with a tokenizer was trained with it."""
    return adapter if adapter and find_file(adapter, "tokenizer.json") else None


def lora_options(flags: JobFlags, dtype: Any) -> dict[str, Any] | None:
    """For `add_lora`, if any flag asks for it."""
    if (flags.lora_rank, flags.lora_alpha) == (None, None) and not flags.lora:
        return None
    rank = flags.lora_rank or DEFAULT_RANK
    alpha = 2 * rank if flags.lora_alpha is None else flags.lora_alpha
    return {
        "targets": list(flags.lora or [LAYERS]),
        "rank": rank,
        "alpha": alpha,
        "dtype": str(dtype),
    }


def _base_config(flags: JobFlags) -> Config:
    presets = jshard.models.PRESETS
    if flags.model in presets:
        config = presets[flags.model]
        return dataclasses.replace(config, layers=flags.layers or config.layers)
    if "/" not in flags.model and not Path(flags.model).is_dir():
        raise ShardingError(
            f"--model {flags.model} is not a preset, a folder or a hub name (owner/model). "
            f"The nearest presets are {nearest(flags.model, presets)}."
        )
    if flags.layers:
        raise ShardingError("--layers cuts only a preset. Leave it out for a checkpoint.")
    if is_adapter_folder(flags.model):
        raise ShardingError(
            f"{flags.model} is an adapter. Give it as --adapter, and its base as --model."
        )
    return read_config(flags.model)


def is_adapter_folder(source: str) -> bool:
    folder = Path(source).expanduser()
    return (folder / "adapter_config.json").is_file() and not (folder / "config.json").exists()
