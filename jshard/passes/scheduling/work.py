"""How long the kernels and collectives of a traced program take, near enough to order them."""

import dataclasses

from jshard.hardware.costs import collective_time, kernel_seconds
from jshard.hardware.gpu import Hardware
from jshard.hardware.profiles import hardware_to_schedule_for
from jshard.ir.primitives import SUMS, factors_of, is_attention, is_fp8_matmul
from jshard.ir.program import Loop, Op, Send
from jshard.ir.tracing import inner_programs, is_pallas_kernel
from jshard.sharding.axes import Axes, device_groups

# The elementwise kernels round a matmul take about a tenth as long as it does.
_WITH_THE_REST = 1.1
# A parameter of a kernel with no arithmetic, such as a weight's cast: the bytes that it moves.
TOUCHED = "touched"
# One that takes a weight from a pipeline's stack. A barrier on its operand would copy that too.
READ_WEIGHT = "read_weight"


@dataclasses.dataclass(frozen=True)
class Prices:
    axes: Axes
    hardware: Hardware

    @classmethod
    def of(cls, axes: Axes) -> "Prices":
        return cls(axes, hardware_to_schedule_for(axes.device))

    def seconds(self, op: Op) -> float:
        """Zero for an operation that is too short to hide anything behind."""
        if op.collective:
            return self._collective_seconds(op.collective)
        if TOUCHED in op.params:
            return kernel_seconds(self.hardware, op.params[TOUCHED])
        if op.has_effects:
            return 0
        return _WITH_THE_REST * self._kernel_seconds(op, self.axes.stage_devices)

    def _kernel_seconds(self, op: Op, devices: int) -> float:
        """Of the matmuls and attention in `op`, whose work `devices` are taken to share."""
        if isinstance(op.run, Loop):
            return op.run.length * sum(self._kernel_seconds(x, devices) for x in op.run.body.ops)
        if op.name == "while":  # It may not run at all, as the experts' overflow seldom does.
            return 0
        if is_pallas_kernel(op.params) and (cost := op.params["cost_estimate"]):
            return kernel_seconds(self.hardware, cost.bytes_accessed, "matmul", cost.flops)
        if (op.name in SUMS or is_attention(op)) and (factors := factors_of(op)):
            bits = 8 if is_fp8_matmul(op) else 16
            return kernel_seconds(self.hardware, 0, factors.kind, factors.flops / devices, bits)
        devices = 1 if op.name == "shard_map" else devices  # Its shapes are one device's already.
        return sum(
            self._kernel_seconds(x, devices) for body in inner_programs(op) for x in body.ops
        )

    def _collective_seconds(self, collective: Send) -> float:
        groups = device_groups(self.axes, collective.axes)
        return collective_time(self.hardware, collective.kind, groups, collective.bytes).seconds
