"""Tokens that a checkpoint never learned, as a base model's chat markup often is."""

from collections.abc import Iterable

import numpy as np

from jshard.models.hub.adapter_places import HEAD
from jshard.models.hub.stored import find_tensors
from jshard.models.layers.config import Config
from jshard.models.registry import find_family
from jshard.utils.files.hub import Source

# Rows that were never a target get the same updates, and end up this alike. Learned ones do not.
_ALIKE = 0.99
_ROWS_AT_ONCE = 4096


def untrained_tokens(source: Source, config: Config, tokens: Iterable[int]) -> list[int]:
    """Those of `tokens` whose row in the head is like another's, so that neither can win."""
    tokens = sorted({token for token in tokens if token < config.vocabulary})
    family = find_family(config)
    found = find_tensors(source, config).weights if tokens else {}
    stored = found.get(f"{HEAD}.weight") or found.get(
        family.tensors(config)["embed/embedding"].name
    )
    if stored is None or stored.shape != (config.vocabulary, config.width):
        return []
    own = _directions(stored.map()[tokens])
    alike = np.zeros(len(tokens), int)
    for start in range(0, config.vocabulary, _ROWS_AT_ONCE):
        alike += (_directions(stored.map()[start:][:_ROWS_AT_ONCE]) @ own.T > _ALIKE).sum(0)
    return [token for token, count in zip(tokens, alike, strict=True) if count != 1]  # 0 if empty


def _directions(rows: np.ndarray) -> np.ndarray:
    rows = np.asarray(rows, np.float32)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
