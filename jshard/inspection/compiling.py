"""Compile a step, and keep what the compiler says while it works."""

import os
import sys
import tempfile
import uuid

import jax


def compile_with_log(lowered: jax.stages.Lowered) -> tuple[jax.stages.Compiled, str]:
    """The partitioner reports some faults only on the process's stderr, so that is read."""
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        os.dup2(log.fileno(), 2)
        try:
            # An option that changes nothing, but spoils JAX's cache: a hit would print no log.
            compiled = lowered.compile({"xla_dump_hlo_pipeline_re": uuid.uuid4().hex})
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            log.seek(0)
            text = log.read()
            sys.stderr.write(text)
    return compiled, text
