"""Choose a Plan from a loss function's traced forward and backward computation.

`traced_graph` traces it into a `graph`. `batch_dims` settles the batch's axes, `folding` ties
repeated layers, and `options` lists what a node may do on the tensor axes. `costs` and
`live_ranges` price that in time and memory, `problem` gathers the prices, and `ilp` finds the
optimum, which `table` writes as rules. See docs/solver.md.
"""
