"""Rank whole layouts: meshes, ZeRO stages, remats and microbatches."""
