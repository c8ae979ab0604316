"""Tokenizers, and tokens on disk."""
