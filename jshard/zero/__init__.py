"""ZeRO as a rewrite of the traced computation, so that it serves any model unmodified.

The loss and its gradient are traced as one device would run them (`tracing`), giving a flat list
of operations (`program`). `reductions` then keeps each gradient as per-device partial sums up to
its reduce-scatter, and `gathers` fetches each weight just ahead of its use. See docs/overlap.md.
"""
