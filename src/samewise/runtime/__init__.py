"""Runs an `Executable`: working memory, results, writes, and operators that fall back to PyTorch."""
