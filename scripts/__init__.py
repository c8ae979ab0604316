"""The `jshard` command."""
