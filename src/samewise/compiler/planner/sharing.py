"""Whether a job is worth sharing among the threads, and in what chunks."""

from __future__ import annotations

from samewise.codegen.builder import Register

# Waking the threads and waiting for them costs about this many cycles, and so does a chunk's set-up ten times over.
_LEAST_SHARED_CYCLES = 12_000
_LEAST_CHUNK_CYCLES = 4_000
_CHUNKS_PER_THREAD = 16


def is_shared(cycles: Register, threads: Register) -> Register:
    return (threads > 1) & (cycles >= _LEAST_SHARED_CYCLES)


def chunk_size(tasks: Register, cycles: Register, threads: Register) -> Register:
    """How many tasks a thread takes at a time: all, if they are not worth sharing."""
    f = tasks.function
    chunks = f.maximum(f.minimum(threads * _CHUNKS_PER_THREAD, cycles // _LEAST_CHUNK_CYCLES), 1)
    chunks = f.select(chunks < threads, chunks, chunks // threads * threads)
    return f.select(is_shared(cycles, threads), (tasks + chunks - 1) // chunks, tasks)
