"""GRPO on a real instruct model, for a reward that a program checks: a sum, and nothing else."""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

import jshard.models


def is_just_the_sum(completions: list[str], total: list[int], **_: Any) -> list[float]:
    """Half of it is for having the sum at all."""
    pairs = zip(completions, map(str, total), strict=True)
    return [
        ((text.strip(" .") == x) + (x in text.replace(".", " ").split())) / 2 for text, x in pairs
    ]


def main() -> None:
    terms = random.Random(0).sample([(a, b) for a in range(10) for b in range(10)], 100)
    records = [
        {"prompt": f"What is {a} + {b}? Give only the number.", "total": a + b} for a, b in terms
    ]
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "sums.jsonl")
        data.write_text("".join(json.dumps(x) + "\n" for x in records))
        flags: dict[str, Any] = {"objective": "grpo", "reward": f"{__file__}:is_just_the_sum"}
        flags |= {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora_rank": 8, "scan": True}
        flags |= {"batch": 4, "seq": 64, "max_tokens": 10, "steps": 16, "lr": 5e-4}
        summary = jshard.models.finetune(data=data, held_out=0.12, validate_every=16, **flags)
    before, after = summary["initial_validation_reward"], summary["validation_reward"]
    print(f"On held-out prompts, the reward went from {before:.3f} to {after:.3f}.")


if __name__ == "__main__":
    main()
