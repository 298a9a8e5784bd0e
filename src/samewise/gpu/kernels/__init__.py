"""A node to the kernels that a GPU launches for it, in LLVM IR, or to a call of a library."""
