"""A kernel's work: its arithmetic, the bytes that it touches, and so its time."""

import dataclasses
import math
import re
from collections.abc import Sequence

from jshard.hardware.compile_only import STAND_IN_SCOPE, STAND_IN_TARGET
from jshard.hardware.costs import attention_flops, kernel_seconds
from jshard.hardware.gpu import Hardware
from jshard.inspection.compiled.hlo import Array, Instruction, Module
from jshard.ir.tracing import PallasKernel

# These launch nothing.
FREE = frozenset(
    "add-dependency after-all bitcast constant get-tuple-element opt-barrier parameter "  # noqa: SIM905
    "partition-id replica-id tuple".split()
)
_MEMORY_BOUND = frozenset(
    "broadcast concatenate convert copy dynamic-slice dynamic-update-slice fusion gather iota "  # noqa: SIM905
    "pad reduce reshape scatter select slice sort transpose".split()
)
_FREE_TARGETS = ("AllocateBuffer", "CreateBuffer", "NopReturnToken")
# XLA's own calls to sort, scan, select and draw, whose time goes to reading and writing.
_MEMORY_BOUND_TARGETS = ("xla.gpu.ext.cub_", "__gpu$TopK", STAND_IN_TARGET)
_PALLAS_TARGETS = ("mosaic_gpu", "__gpu$xla.gpu.triton", "triton_kernel_call")
_SLICES = ("slice", "dynamic-slice", "gather")
_IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}  # and the operand that is written


@dataclasses.dataclass(frozen=True)
class Kernel:
    kind: str  # "matmul", "attention", "pallas", "other" or "unknown"
    seconds: float
    flops: float = 0
    dtype: str = ""  # of a matmul's wider operand
    hero: Instruction | None = None  # the matmul or call, which may be inside a fusion


def read_kernel(
    module: Module,
    instruction: Instruction,
    hardware: Hardware,
    pallas: Sequence[PallasKernel] = (),
) -> Kernel:
    memory_seconds = kernel_seconds(hardware, _bytes_touched(module, instruction))
    fused = _fused(module, instruction)
    each = (_declared(x, hardware, pallas) or _heavy(x, hardware) for x in fused)
    parts = [kernel for kernel in each if kernel]
    if parts:
        seconds = max(memory_seconds, sum(part.seconds for part in parts))
        main = max(parts, key=lambda part: (part.kind == "unknown", part.seconds))
        return dataclasses.replace(main, seconds=seconds, flops=sum(part.flops for part in parts))
    if instruction.target in _FREE_TARGETS:
        return Kernel("other", 0)
    kind = "other" if instruction.opcode in (*_MEMORY_BOUND, "custom-call") else "unknown"
    return Kernel(kind, memory_seconds, hero=instruction)


def _fused(module: Module, instruction: Instruction) -> list[Instruction]:
    if instruction.opcode != "fusion":
        return [instruction]
    return [y for x in module.called(instruction)[0].instructions for y in _fused(module, x)]


def _declared(x: Instruction, hardware: Hardware, pallas: Sequence[PallasKernel]) -> Kernel | None:
    """A Pallas kernel at its `cost_estimate`. HLO drops that, so it is found by shapes and name."""
    if not x.target.startswith(_PALLAS_TARGETS):
        return None
    arrays = [*x.arrays, *(array for operand in x.operands for array in operand.arrays)]
    alike = [kernel for kernel in pallas if kernel.shapes <= {array.shape for array in arrays}]
    alike = [kernel for kernel in alike if f"/{kernel.name}/" in x.op_name] or alike
    most = max((len(kernel.shapes) for kernel in alike), default=0)
    costs = [kernel.cost for kernel in alike if len(kernel.shapes) == most]
    if not costs or None in costs:
        return None
    bits = max(arrays, key=lambda array: array.size).bits
    seconds = (kernel_seconds(hardware, c.bytes_accessed, "matmul", c.flops, bits) for c in costs)
    return Kernel("pallas", max(seconds))


def _heavy(instruction: Instruction, hardware: Hardware) -> Kernel | None:
    """The kernel, if `instruction` is one that its bytes alone do not price."""
    target, operands = instruction.target, [x.arrays[0] for x in instruction.operands if x.arrays]
    is_stand_in = target == STAND_IN_TARGET and STAND_IN_SCOPE in instruction.op_name
    if target.startswith("__cudnn$fmha") or is_stand_in:
        # A stand-in's name says what cuDNN's own configuration does.
        window = instruction.find(r'(?:"sliding_window_length":\s*"?|\bmask\[\w+,)(\d+)')
        flops = attention_flops(
            operands[0].shape,
            operands[2].shape,
            causal="CAUSAL" in instruction.attributes,
            window=int(window or 0),
            backward="Backward" in target or f"{STAND_IN_SCOPE}_backward" in instruction.op_name,
        )
        seconds = kernel_seconds(hardware, 0, "attention", flops)
        return Kernel("attention", seconds, flops, hero=instruction)
    if flops := _matmul_flops(instruction, operands):
        wider = max(operands[:2], key=lambda x: x.bits)
        seconds = kernel_seconds(hardware, 0, "matmul", flops, wider.bits)
        return Kernel("matmul", seconds, flops, wider.dtype, instruction)
    is_opaque = instruction.opcode in ("custom-call", "convolution", "ragged-dot", "fft")
    if is_opaque and not target.startswith((*_FREE_TARGETS, *_MEMORY_BOUND_TARGETS)):
        return Kernel("unknown", 0, hero=instruction)
    return None


def _matmul_flops(instruction: Instruction, operands: list[Array]) -> int:
    target = instruction.target
    if instruction.opcode == "dot" or target.startswith("__cublas$"):
        dims = instruction.find(r'lhs_contracting_dim\w*"?[=:]\s*[{\[]([^}\]]*)')
        if dims is None and target:
            return 0
        depth = math.prod(operands[0].shape[int(i)] for i in re.findall(r"\d+", dims or ""))
        return 2 * instruction.arrays[0].size * depth
    if target.startswith("__cudnn$conv") and (labels := instruction.find(r"dim_labels=\w+_(\w+)")):
        outputs, filters = instruction.arrays[0], operands[1]
        if "BackwardInput" in target:
            outputs = operands[0]
        elif "BackwardFilter" in target:
            outputs, filters = filters, outputs
        return 2 * outputs.size * filters.size // filters.shape[labels.index("o")]
    return 0


def _bytes_touched(module: Module, instruction: Instruction) -> int:
    if instruction.opcode in _SLICES:
        return 2 * instruction.bytes
    if instruction.opcode in _IN_PLACE:
        return 2 * _bytes_written(instruction)
    if instruction.opcode != "fusion":
        return instruction.bytes + sum(x.bytes for x in instruction.operands)
    [fused] = module.called(instruction)
    parameters = [x for x in fused.instructions if x.opcode == "parameter"]
    return _bytes_written(fused.root) + sum(map(_bytes_read, parameters))


def _bytes_read(value: Instruction) -> int:
    """A loop's kernels take a whole stack as an operand, and touch one layer of it."""

    def by(user: Instruction) -> int:
        if user.opcode == "bitcast" and user.users:
            return _bytes_read(user)
        if user.operands[0] is value and user.opcode in (*_SLICES, *_IN_PLACE):
            return user.bytes if user.opcode in _SLICES else 0
        return value.bytes

    return min(value.bytes, sum(map(by, value.users)))


def _bytes_written(root: Instruction) -> int:
    if root.opcode in ("tuple", "bitcast"):
        return sum(map(_bytes_written, root.operands))
    if root.opcode in _IN_PLACE:
        return root.operands[_IN_PLACE[root.opcode]].bytes
    return root.bytes
