"""The benchmark of tokenizing."""
