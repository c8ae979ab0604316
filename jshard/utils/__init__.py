"""Errors, pytrees, path patterns, text, disk and processes. Nothing here knows of sharding."""
