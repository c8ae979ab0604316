"""Groups of flags, each declared once as a dataclass and shared between commands."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from jshard.hardware.cards import HARDWARE
from jshard.models.registry import PRESETS
from jshard.sharding.offload import OFFLOADABLE
from jshard.sharding.plan.planner import DEFAULT_ZERO
from jshard.sharding.remat import REMAT_POLICIES
from jshard.utils.defaults import DefaultNumber, DefaultText

Dtype = Literal["float32", "bfloat16", "float16"]
TpPath = Annotated[
    Literal["compiler", "manual"], Option(help="Who writes tensor parallelism's collectives.")
]
Quantize = Annotated[
    Literal["int8", "int4"] | None, Option(help="Store the frozen matrices in this many bits.")
]
CpuDevices = Annotated[
    int | None, Option(min=1, max=1024, help="Run on this many simulated devices.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]


# --auto or a saved plan may replace these.
_MESH, _ZERO, _ONE = DefaultText("data=-1"), DEFAULT_ZERO, DefaultNumber(1)
_SFT = DefaultText("sft")


@dataclasses.dataclass(frozen=True)
class JobFlags:
    """What is trained, and how it is laid out."""

    model: Annotated[
        str,
        Option(help=f"A hub name, a folder, a run's folder, or a preset: {', '.join(PRESETS)}."),
    ] = "llama-tiny"
    layers: Annotated[int | None, Option(min=1, help="Cut a preset to this depth.")] = None
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Take only the model's config, with random weights.")
    ] = False
    mesh: Annotated[
        str,
        Option(help="Sizes of stage, replica, data, expert, context, model. data takes the rest."),
    ] = _MESH
    context_method: Annotated[
        Literal["all-to-all", "all-gather"] | None,
        Option(help="How attention crosses the context axis. Default: by the cost model."),
    ] = None
    zero: Annotated[int, Option(min=0, max=3, help="The ZeRO stage.")] = _ZERO
    rules: Annotated[Path | None, Option(help="A TOML file of overrides.")] = None
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="PATTERN=SPEC", help="An override: 'lm_head/kernel=None,model'."),
    ] = None
    no_zero: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Exempt parameters from ZeRO.")
    ] = None
    batch: Annotated[
        int | None, Option(min=1, max=2**22, help="Sequences, pairs or prompts in a step.")
    ] = None
    seq: Annotated[int | None, Option(min=2, max=2**24, help="Tokens in a sequence.")] = None
    mask_documents: Annotated[
        bool, Option(help="Keep attention inside each document of a packed sequence.")
    ] = False
    microbatches: Annotated[
        int, Option(min=1, max=2**16, help="Parts of a batch, for gradient accumulation.")
    ] = _ONE
    remat: Annotated[
        str | None,
        Option(
            metavar="|".join(REMAT_POLICIES),
            help="Or by layer: full:20,minimal. Default: none, or matmuls with --scan.",
        ),
    ] = None
    offload: Annotated[
        list[str] | None,
        Option(metavar="|".join(OFFLOADABLE), help="Keep this in host memory. It may repeat."),
    ] = None
    virtual_stages: Annotated[
        int, Option(min=1, max=2**12, help="Chunks of layers on each stage, to interleave them.")
    ] = _ONE
    scan: Annotated[bool, Option(help="Scan the layers: quicker to compile, slower to run.")] = (
        False
    )
    dtype: Annotated[
        Dtype | None,
        Option(help="Default: bfloat16 on a GPU that has it, float16 on others, else float32."),
    ] = None
    reduce_dtype: Annotated[
        Dtype | None, Option(help="What gradients are summed in. Default: --dtype.")
    ] = None
    state_dtype: Annotated[
        Literal["float32", "bfloat16"] | None,
        Option(help="Of the weights and moments. bfloat16 halves them, and rounds stochastically."),
    ] = None
    quantize: Quantize = None
    overlap: Annotated[bool, Option(help="Hide ZeRO's collectives behind compute.")] = True
    cpu_devices: CpuDevices = None
    fp8: Annotated[bool, Option(help="Run the layers' matmuls in FP8.")] = False
    tp: TpPath = "compiler"
    lora_rank: Annotated[
        int | None, Option(min=1, max=4096, help="Freeze the model, and train LoRA of this rank.")
    ] = None
    lora: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN",
            help="LoRA's matrices, or PEFT's names. Default: the layers' projections.",
        ),
    ] = None
    lora_alpha: Annotated[float | None, Option(help="Default: twice the rank.")] = None
    lora_dropout: Annotated[
        float | None, Option(min=0, max=0.999, help="The rate of dropout on LoRA's inputs.")
    ] = None
    adapter: Annotated[
        str | None, Option(metavar="FOLDER", help="LoRA in PEFT's format, to go on training.")
    ] = None
    grow_vocabulary: Annotated[
        bool, Option(help="Add rows to the embedding and the head for the tokenizer's new tokens.")
    ] = False
    extend_context: Annotated[
        int | None,
        Option(min=2, max=2**24, metavar="TOKENS", help="Stretch the model's positions, by YaRN."),
    ] = None
    dropout: Annotated[
        bool, Option(help="Apply the dropout in the checkpoint's config, and LoRA's.")
    ] = True
    balancing: Annotated[
        float | None,
        Option(min=0, help="The weight of experts' balancing loss. Default: the model's."),
    ] = None
    z_loss: Annotated[float | None, Option(min=0, help="The weight of the router's z-loss.")] = None
    output_z_loss: Annotated[
        float | None, Option(min=0, help="The weight of the z-loss of the head's logits.")
    ] = None
    bias_rate: Annotated[
        float | None,
        Option(min=0, help="How far a step moves a router's balancing bias. Default: 0.001."),
    ] = None
    headroom: Annotated[
        float | None,
        Option(
            min=1, help="Rows that an expert computes at once, over its even share. Default: 1.125."
        ),
    ] = None
    objective: Annotated[
        str, Option(metavar="sft|dpo|grpo|FILE.py:CLASS", help="What the model learns.")
    ] = _SFT
    beta: Annotated[
        float | None,
        Option(min=0, help="The pull to the first weights. Default: 0.1 for DPO, 0 for GRPO."),
    ] = None
    max_tokens: Annotated[
        int | None,
        Option(min=1, help="Of an answer. Default: all for DPO; for GRPO 512, or half of --seq."),
    ] = None
    reward: Annotated[
        list[str] | None,
        Option(metavar="FILE.py:FUNCTION", help="It scores GRPO's answers. Several are summed."),
    ] = None
    group: Annotated[
        int | None, Option(min=2, max=1024, help="GRPO's answers to each prompt. Default: 8.")
    ] = None
    temperature: Annotated[float | None, Option(help="Of GRPO's samples. Default: 1.")] = None
    sample_batch: Annotated[
        int | None, Option(min=1, help="How many answers GRPO writes at once. Default: a step's.")
    ] = None
    auto: Annotated[bool, Option("--auto", help="Let the solver choose what is not given.")] = False
    memory: Annotated[
        str | None,
        Option(metavar="70GiB", help="--auto's limit on a device. Default: just under JAX's."),
    ] = None
    time_limit: Annotated[
        float, Option(min=0, help="Seconds for each of --auto's searches, tracing aside.")
    ] = 60
    shortlist: Annotated[
        int, Option(min=0, max=64, help="How many of --auto's best layouts to compile and replay.")
    ] = 3
    auto_hardware: Annotated[
        str | None,
        Option(metavar="NAME|FILE", help="The profile that --auto uses. Default: the devices'."),
    ] = None


@dataclasses.dataclass(frozen=True)
class ClusterFlags:
    """GPUs that are not attached."""

    hardware: Annotated[
        str | None,
        Option(metavar="|".join([*HARDWARE, "FILE"]), help="Use GPUs that are not attached."),
    ] = None
    devices: Annotated[
        int | None, Option(min=1, help="How many of them. Default: what --mesh needs, or 8.")
    ] = None
    gpus_per_host: Annotated[
        int | None, Option(min=1, max=2**16, help="How many share a host. Default: the profile's.")
    ] = None
