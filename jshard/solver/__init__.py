"""Choose a Plan from a loss function's traced forward and backward computation.

`sketch` traces it into a `graph`, whose operations `primitives` describes. `rows` settles the
batch's axes, `folding` ties repeated layers, and `options` lists what a node may do on the others.
`costs` and `memory` price that, `problem` gathers the prices, and `ilp` finds the optimum, which
`table` writes as rules. See docs/solver.md.
"""
