"""Read a compiled program: its instructions, kernels, collectives and memory."""
