"""Experts that are written with a sort and `ragged_dot`."""
