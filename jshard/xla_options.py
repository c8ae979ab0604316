"""The XLA options that help a jshard step."""

from typing import Any

from jshard.plan import Plan


def compiler_options(plan: Plan) -> dict[str, Any]:
    """Options for `jax.jit(step, compiler_options=...)`. A step is correct without them."""
    device = plan.axes.device
    if device is None or device.platform != "gpu":
        return {}
    return {
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_enable_latency_hiding_scheduler": True,
    }
