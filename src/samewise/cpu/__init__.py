"""The back end for CPUs: its passes, its kernels and its threads."""
