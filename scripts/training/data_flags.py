"""The flags of `jshard train` that say what it reads."""

import dataclasses
import math
from pathlib import Path
from typing import Annotated

from typer import Option

from jshard import ShardingError
from jshard.data.files import Format


@dataclasses.dataclass(frozen=True)
class DataFlags:
    data: Annotated[
        list[str] | None,
        Option(
            metavar="FILE|GLOB",
            help="Text, JSON Lines or tokens; repeat it for more. Default: Python's help topics.",
        ),
    ] = None
    tokenizer: Annotated[
        str | None,
        Option(help="bytes, a tokenizer.json, a folder or a hub name. Default: the model's own."),
    ] = None
    data_format: Annotated[Format | None, Option(help="Default: by each file's suffix.")] = None
    field: Annotated[str, Option(help="The field of JSON Lines that holds the text.")] = "text"
    data_cache: Annotated[
        Path | None, Option(help="Where tokens are kept. Default: ~/.cache/jshard/tokens.")
    ] = None
    end_of_text: Annotated[
        int | None, Option(min=0, help="The token after a document. Default: the tokenizer's.")
    ] = None
    mask_documents: Annotated[
        bool, Option(help="Keep attention inside each document of a packed sequence.")
    ] = False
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
        int, Option(min=1, help="The most that one validation reads.")
    ] = 1024

    def __post_init__(self) -> None:
        if isinstance(self.data, str | Path):
            object.__setattr__(self, "data", [str(self.data)])
        if not math.isfinite(self.held_out):
            raise ShardingError("--held-out must be a finite number.")
        if self.held_out and self.validation_data:
            raise ShardingError("Give --held-out or --validation-data, but not both.")
        if self.validate_every and not (self.held_out or self.validation_data):
            raise ShardingError("--validate-every needs --held-out or --validation-data.")
