"""Text from a model: a prefill, then a compiled decode loop over a cache of keys and values."""
