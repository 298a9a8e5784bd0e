"""TorchScript under capture. Python runs its graphs, since its own interpreter takes every size for a plain number.

`graphs` reads a graph, `interpreter` walks it, and `primitives` has the operators that never reach the dispatcher.
`values` converts arguments and results, and `attributes` lets the survey see a script module's state.
"""
