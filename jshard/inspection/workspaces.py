"""Memory that a GPU would take for its libraries, but that a compile-only device leaves out."""

import math

from jshard.hardware.compile_only import mask_workspace_shape
from jshard.inspection.hlo import Module


def unsized_workspaces(module: Module) -> dict[str, int]:
    """An entry for the report's memory, if cuDNN's attention makes the gradient of a mask.

    Only one call's workspace is held at a time. It is counted as if that were at the step's peak.
    """
    sizes = []
    for computation in module.computations.values():
        for x in computation.instructions:
            is_backward = x.target.startswith("__cudnn$fmha") and "Backward" in x.target
            # Its results are the gradients of q, k, v and the mask, and then the workspace.
            if is_backward and len(x.arrays) == 5 and x.arrays[-1].size == 0:
                batch, heads, length, _ = x.arrays[0].shape
                sizes.append(2 * math.prod(mask_workspace_shape(batch, heads, length)))
    return {"attention_workspace": max(sizes)} if sizes else {}
