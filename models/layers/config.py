"""What every family's config has, and what the rest of jshard asks of one."""

import dataclasses
from collections.abc import Hashable

import jshard
from jshard.models.layers.mixers import Mixer, SoftmaxAttention
from jshard.utils.errors import require_count, require_positive

# The same on every mesh, so that one seed or checkpoint gives the same arrays everywhere.
VOCABULARY_MULTIPLE = 128
MAX_LAYERS = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    model_type: str  # which finds its policy
    vocabulary: int
    width: int
    layers: int
    heads: int
    mlp_width: int
    context: int
    tied: bool = False
    norm_eps: float = 1e-5
    attention_dropout: float = 0.0
    logit_cap: float | None = None  # the soft cap of the head's logits

    def __post_init__(self) -> None:
        for name in ("vocabulary", "width", "layers", "heads", "mlp_width", "context"):
            require_count(name, getattr(self, name))
        for name, rate in self.dropouts.items():
            if not 0 <= rate < 1:
                raise jshard.ShardingError(f"{name}={rate} must be at least 0 and below 1.")
        if self.logit_cap is not None:
            require_positive("logit_cap", self.logit_cap)
        if self.layers > MAX_LAYERS:
            raise jshard.ShardingError(f"layers={self.layers} is over the limit of {MAX_LAYERS:,}.")

    @property
    def dropouts(self) -> dict[str, float]:
        """The rates that are not zero, by field. They apply only where the model is given a key."""
        return {name: x for name, x in vars(self).items() if name.endswith("dropout") and x}

    @property
    def drops_in_layers(self) -> bool:
        """Whether each layer needs a random key of its own."""
        return bool(self.attention_dropout)

    def mixer_of(self, layer: int) -> Mixer:
        return SoftmaxAttention(dropout=self.attention_dropout)

    def options_of(self, layer: int) -> dict[str, Hashable]:
        """Keywords for that layer's block. They must differ just where the weights' shapes do."""
        return {}

    def cache_of(self, layer: int) -> int:
        """The layer whose cache it uses in generation."""
        return layer

    def mixing_flops(self, layer: int, seq: int) -> int:
        """Of its mixer, for each token, forward and backward. As in PaLM, a mask saves nothing."""
        return 12 * self.width * seq

    @property
    def routed_layers(self) -> list[int]:
        """Those that have experts."""
        return []

    def check_length(self, length: int) -> None:
        """Refuse a sequence that the model has no positions for. Rotary ones never run out."""

    def extended_to(self, context: int) -> "Config":
        raise jshard.ShardingError(
            f"A {self.model_type} model has no rotary positions, so its context cannot be extended."
        )

    @property
    def reads_every_token(self) -> bool:
        """Whether a row's last token, which predicts nothing, still changes the loss."""
        return False

    def share_used(self, path: str) -> float:
        """How much of that weight each token uses."""
        return 1

    def stages_of_generation(self, length: int, count: int) -> list[tuple["Config", int]]:
        """Which config makes how many of `count` new tokens. Each reads the whole text anew."""
        return [(self, count)]

    @property
    def padded_vocabulary(self) -> int:
        return -(-self.vocabulary // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
