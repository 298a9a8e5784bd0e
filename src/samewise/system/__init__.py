"""What the operating system gives: cores, memory, `fork` and the cache on disk."""
