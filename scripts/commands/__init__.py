"""The subcommands: each parses flags and prints."""
