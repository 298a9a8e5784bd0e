"""The calling convention: a call's structure, its signature, and the arrays that it passes."""
