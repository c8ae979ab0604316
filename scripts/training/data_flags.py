"""The flags of `jshard train` that say what it reads."""

import dataclasses
import math
from pathlib import Path
from typing import Annotated

from typer import Option

from jshard import ShardingError
from jshard.data.dataset import check_weights
from jshard.data.sources.files import Format


@dataclasses.dataclass(frozen=True)
class DataFlags:
    data: Annotated[
        list[str] | None,
        Option(
            metavar="FILE|GLOB|FOLDER",
            help="Text, records, chats or tokens; repeat for more. Default: Python's help topics.",
        ),
    ] = None
    data_weights: Annotated[
        str | None,
        Option(metavar="W,W", help="Each --data's share of the sequences. Default: by their size."),
    ] = None
    epochs: Annotated[
        int | None, Option(min=1, max=10**6, help="Passes over the data, instead of --steps.")
    ] = None
    chat_template: Annotated[
        str | None,
        Option(help="A Jinja file, a model that has one, or plain. Default: the tokenizer's own."),
    ] = None
    preview: Annotated[
        int,
        Option(
            min=0, max=10**4, metavar="N", help="Print N examples with their targets, and exit."
        ),
    ] = 0
    tokenizer: Annotated[
        str | None,
        Option(help="bytes, a tokenizer.json, a folder or a hub name. Default: the model's own."),
    ] = None
    data_format: Annotated[Format | None, Option(help="Default: by content or suffix.")] = None
    field: Annotated[
        str | None, Option(help="Which field of a record to read. Default: its chat, or text.")
    ] = None
    column: Annotated[
        list[str] | None,
        Option(metavar="NEW=OLD", help="Read the column OLD as NEW, or with no OLD leave NEW out."),
    ] = None
    data_cache: Annotated[
        Path | None, Option(help="Where tokens are kept. Default: ~/.cache/jshard/tokens.")
    ] = None
    end_of_text: Annotated[
        int | None, Option(min=0, help="The token after a document. Default: the tokenizer's.")
    ] = None
    held_out: Annotated[
        float, Option(min=0, max=0.5, help="Validate on this share of the data, from its end.")
    ] = 0.0
    validation_data: Annotated[
        list[str] | None, Option(metavar="FILE|GLOB", help="Validate on these files instead.")
    ] = None
    validate_every: Annotated[
        int | None, Option(min=1, help="Steps between validations. Default: a tenth of --steps.")
    ] = None
    validation_sequences: Annotated[
        int | None,
        Option(min=1, help="The most that one validation reads. Default: 1024, or all chats."),
    ] = None

    def __post_init__(self) -> None:
        if isinstance(self.data, str | Path):
            object.__setattr__(self, "data", [str(self.data)])
        if not math.isfinite(self.held_out):
            raise ShardingError("--held-out must be a finite number.")
        if self.held_out and self.validation_data:
            raise ShardingError("Give --held-out or --validation-data, but not both.")
        if self.validate_every and not (self.held_out or self.validation_data):
            raise ShardingError("--validate-every needs --held-out or --validation-data.")
        if self.epochs and self.data_weights:
            raise ShardingError("A mixture by --data-weights has no --epochs. Give --steps.")

    @property
    def weights(self) -> list[float] | None:
        if self.data_weights is None:
            return None
        try:
            weights = list(map(float, self.data_weights.split(",")))
        except ValueError:
            raise ShardingError(
                f"--data-weights {self.data_weights} must be numbers with commas, such as 3,1."
            ) from None
        check_weights(weights, len(self.data or ()))
        return weights
