"""The ways of stretching rotary positions (RoPE) over a longer context."""

import dataclasses
import math

import numpy as np


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3's: slow rotations are stretched by `factor`, and fast ones are left alone."""

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context: int = 8192
    is_linear: bool = False  # Then all are stretched.

    def stretched(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = frequencies * self.original_context / (2 * math.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return frequencies * (
            1 / self.factor if self.is_linear else kept + (1 - kept) / self.factor
        )

    @property
    def amplitude(self) -> float:
        return 1


@dataclasses.dataclass(frozen=True)
class Yarn:
    """YaRN (arXiv 2309.00071): a ramp by dimension from kept to stretched, and sharper scores."""

    factor: float
    original_context: int
    beta_fast: float = 32  # A pair that turns more often in the original context is left alone.
    beta_slow: float = 1  # One that turns less often is stretched in full.
    truncate: bool = True  # whether the ramp's ends are whole pairs
    attention_factor: float | None = None

    def stretched(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_context / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        ramp = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
        return frequencies * (1 - ramp + ramp / self.factor)

    def extended(self, stated: int, context: int) -> "Yarn":
        """A config may state the context from before its stretch, as Qwen's do."""
        factor = self.factor * max(1, context / max(stated, self.factor * self.original_context))
        is_usual = math.isclose(self.amplitude, yarn_amplitude(self.factor), rel_tol=1e-4)
        amplitude = None if is_usual else self.attention_factor
        return dataclasses.replace(self, factor=factor, attention_factor=amplitude)

    @property
    def amplitude(self) -> float:
        """Of the cosines and sines."""
        given = self.attention_factor
        return yarn_amplitude(self.factor) if given is None else given


def yarn_amplitude(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(1, factor))
