"""Folded and packed weights, each held once: in memory, or mapped from the cache."""
