"""Stand-ins for attached GPUs, with the attributes that XLA gives them."""

import types

GIB = 2**30


def attached(kind, capability, *, count=1, hosts=1, limit=20 * GIB, process_each=False):
    return [
        types.SimpleNamespace(
            id=i,
            platform="gpu",
            client=object(),
            device_kind=kind,
            compute_capability=capability,
            partition_index=i * hosts // count,
            process_index=i if process_each else i * hosts // count,
            memory_stats=lambda: {"bytes_limit": limit},
        )
        for i in range(count)
    ]
