"""Rewrites of the traced step. They serve any model unmodified."""
