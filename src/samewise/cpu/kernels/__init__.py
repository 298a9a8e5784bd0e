"""A node -> a loop nest in LLVM IR. `generate.py` has the generator of each kind of node."""
