"""Choose a Plan from a loss function's traced forward and backward computation.

`graph` traces it. `ilp` chooses each operation's layout on one mesh's tensor axes. `search` ranks
meshes and settings by an estimate, and has `ilp` and the compiler confirm the best few.
"""
