"""The benchmark of loading a checkpoint."""
