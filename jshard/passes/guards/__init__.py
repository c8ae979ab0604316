"""Keep a program away from what XLA gets wrong."""
