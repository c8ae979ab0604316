"""Memory that a GPU would take for its libraries, but that a compile-only device leaves out."""

import math

from jshard.hardware.compile_only import mask_workspace_shape
from jshard.inspection.compiled.hlo import Module


def unsized_workspaces(module: Module) -> dict[str, int]:
    """An entry for the report's memory, if cuDNN's attention has a large workspace.

    It has one for the gradient of a mask, and for packed documents it sums the queries' gradient in
    float32, at the call's whole length for each document.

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
            documents = int(x.find(r'"max_seg_per_batch":\s*"?(\d+)') or 1)
            if is_backward and documents > 1 and x.arrays[-1].size == 0:
                sizes.append(4 * documents * x.arrays[0].size)
    return {"attention_workspace": max(sizes)} if sizes else {}
