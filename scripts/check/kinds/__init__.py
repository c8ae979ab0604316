"""The checks, one kind in each file."""
