"""The benchmark of saving."""
