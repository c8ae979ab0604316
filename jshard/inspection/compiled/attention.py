"""What a compiled program's names say of how it runs attention."""

import re
from collections.abc import Iterator

from jshard.sharding.context_method import Split


def attention_notes(hlo: str) -> Iterator[str]:
    for groups, stripes in sorted(set(re.findall(r"\bcontext\[(\d+)x(\d+)\]", hlo))):
        yield f"Across the context axis, attention uses {Split(int(groups), int(stripes))}."
    if re.search(r"\biterations\[[\d.]+\]", hlo):
        yield (
            "Attention runs in tiles, and skips the keys that a tile cannot see. It is priced as "
            "if each sequence were one document, so short documents take less."
        )
