"""A lowered graph -> an `Executable`. Start at `build.py`."""
