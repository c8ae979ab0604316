"""The model families: each one's mathematics, rules and checkpoint."""
