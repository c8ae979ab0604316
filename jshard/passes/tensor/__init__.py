"""Tensor parallelism's collectives, as operations that can be scheduled."""
