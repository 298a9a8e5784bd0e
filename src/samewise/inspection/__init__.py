"""Reports on a compiled model: what it accepts, and where its time goes."""
