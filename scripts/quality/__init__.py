"""Measurements on real checkpoints, for the results page."""
