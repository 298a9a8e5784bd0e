"""Expressions -> LLVM IR -> machine code, for any device."""
