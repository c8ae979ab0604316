"""A checkpoint's perplexity with narrow weights, beside PyTorch's with the nearest integers."""

import math
from typing import Annotated, Any

import numpy as np
import typer

import jshard
import jshard.data
import jshard.models

GROUP = 64


def nearest_perplexity(name: str, bits: int | None, batches: list[Any]) -> float:
    """Each group of a row's weights is scaled so that its largest is the largest integer."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        for module in model.model.layers.modules():
            if bits and isinstance(module, torch.nn.Linear):
                groups = module.weight.view(-1, GROUP)
                scale = groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
                groups.copy_((groups / scale).round() * scale)
        rows = (torch.tensor(batch["tokens"]).long() for batch in batches)
        return math.exp(np.mean([model(x, labels=x).loss.item() for x in rows]))


def main(
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-135M", sequences: int = 16
) -> None:
    data = jshard.data.read(None, model, seq=256)
    batches = list(data.validation_batches(4, sequences))
    for kind, bits in ((None, None), ("int8", 8), ("int4", 4)):
        loaded = jshard.models.load(model, quantize=kind, scan=True)
        plan = jshard.make_plan(loaded, jshard.make_mesh(), jshard.models.rules(loaded))
        ours = jshard.models.evaluate(loaded, batches, plan)["perplexity"]
        theirs = nearest_perplexity(model, bits, batches)
        print(f"{kind or 'float32'}: jshard {ours:.3f}, PyTorch {theirs:.3f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
