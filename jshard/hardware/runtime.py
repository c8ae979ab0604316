"""What is known of XLA's runtime and cuDNN, which differ between the supported versions."""

import jax
from jax._src import lib, xla_bridge  # JAX has no public way to ask what these two know.

# The runtime copies a loop's slice from an offset that the compiler has worked out. Before 0.11.1
# the compiler took any index into host memory for the loop's own counter, so a loop that runs
# backward read the wrong slice (openxla/xla#46231, mended by #46308).
MISPLACES_HOST_SLICES = jax.__version_info__ < (0, 11, 1)
# Earlier, xla_gpu_enable_dynamic_slice_fusion is off. On jax 0.10.2 it fails to compile.
WRITES_MATMULS_INTO_SLICES = jax.__version_info__ >= (0, 11, 1)
# Before this, packed attention gave NaN for a segment of length zero (NVIDIA/cudnn-frontend#943),
# and before 9.18 in any backward pass on Hopper (NVIDIA/TransformerEngine#2186).
PACKING_CUDNN = (9, 25)


def cudnn_version() -> tuple[int, int] | None:
    """Of the library that JAX loads, which need not be the installed wheel's. None with no CUDA."""
    if lib.cuda_versions is None:
        return None
    major, rest = divmod(lib.cuda_versions.cudnn_get_version(), 10_000)
    return major, rest // 100


def has_started() -> bool:
    """Whether JAX has made its devices, after which their settings no longer count."""
    return xla_bridge.backends_are_initialized()
