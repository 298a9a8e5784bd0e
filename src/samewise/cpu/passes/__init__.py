"""The passes that choose a CPU's kernels and pack their weights. `pipeline.py` lists all that run."""
