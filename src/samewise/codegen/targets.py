"""The CPUs that code is generated for."""

from __future__ import annotations

import dataclasses
import functools
import platform
from dataclasses import dataclass

from samewise.codegen import dots
from samewise.codegen.dots import Dot
from samewise.errors import Unsupported
from samewise.ir.formats import Format


@dataclass(frozen=True)
class Target:
    """A set of a CPU's features, with the `dots` that they give besides float32's.

    `lanes` counts float32. `cache` is the second-level cache that one core can count on, in bytes.
    """

    name: str
    architecture: str
    cpu: str
    features: str
    needs: tuple[str, ...]
    lanes: int
    registers: int
    cache: int
    dots: tuple[Dot, ...] = ()

    @property
    def has_scalef(self) -> bool:
        return "avx512f" in self.needs

    def dot_for(self, form: Format) -> Dot:
        """The fastest that holds the format's integers. All give the same sums."""
        fitting = [
            dot
            for dot in (dots.FMA, *self.dots)
            if dot.left.bits >= form.activations.bits and dot.right.bits >= form.weights.bits
        ]
        return max(fitting, key=lambda dot: dot.per_cycle * dot.products_per_word)


_AVX2 = ("avx2", "fma", "f16c", "bmi2", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

_EVERY = (
    Target("avx512", "x86_64", "x86-64-v4", "", _AVX512, 16, 32, 1 << 20, (dots.PMADDWD_512, dots.PMADDUBSW_512)),
    Target("avx2", "x86_64", "x86-64-v3", "+fast-gather", _AVX2, 8, 16, 1 << 19, (dots.PMADDWD, dots.PMADDUBSW)),
    Target("neon", "aarch64", "generic", "+neon", (), 4, 32, 1 << 20),
)
TARGETS = {target.name: target for target in _EVERY}


def _extended(base: str, name: str, feature: str, *own: Dot) -> Target:
    target = TARGETS[base]
    features = ",".join(filter(None, (target.features, f"+{feature}")))
    return dataclasses.replace(target, name=name, features=features, needs=(*target.needs, feature), dots=own)


# By the name of the target that they extend. They differ from it only in the lower formats.
EXTENDED = {
    "avx512": _extended("avx512", "avx512-vnni", "avx512vnni", dots.DPWSSD, dots.DPBUSD),
    "avx2": _extended("avx2", "avx2-vnni", "avxvnni", dots.DPWSSD, dots.DPBUSD),
    "neon": _extended("neon", "neon-dot", "dotprod", dots.SDOT),
}

# With one of these, a model's own code is for a GPU, and whatever else is generated is for this CPU.
CUDA, SIMULATED_CUDA = GPU_TARGETS = ("cuda", "cuda-simulated")


@functools.cache
def runnable_targets() -> tuple[str, ...]:
    """The targets that this machine can execute, best first."""
    from llvmlite import binding

    machine = platform.machine().lower()
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    features = binding.get_host_cpu_features() if architecture == "x86_64" else {}
    fitting = (target for target in TARGETS.values() if target.architecture == architecture)
    return tuple(target.name for target in fitting if all(features.get(name) for name in target.needs))


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(f"there is no target {name!r}: choose from {', '.join((*TARGETS, *GPU_TARGETS))}")
    return TARGETS[name]


def target_to_run(name: str | None) -> Target:
    """The named target, or else the best for this machine."""
    name, runnable = None if name in GPU_TARGETS else name, runnable_targets()
    if not name and not runnable:
        raise Unsupported("this CPU has none of AVX2, AVX-512 and NEON")
    if name and target_named(name).name not in runnable:
        raise ValueError(f"this CPU cannot run code for {name}; it can for: {', '.join(runnable) or 'no target'}")
    return TARGETS[name or runnable[0]]
