"""A mixture of experts. `operation.py` puts the parts together, and docs/experts.md explains."""
