"""The CPUs that code is generated for."""

from __future__ import annotations

import dataclasses
import functools
import platform
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from samewise.codegen import dots
from samewise.codegen.dots import Dot
from samewise.errors import Unsupported
from samewise.ir.formats import Format
from samewise.system import host

# The caches for which the kernels' blocks make sense.
_LEAST_CACHE, _MOST_CACHE = 256 << 10, 4 << 20


@dataclass(frozen=True)
class Target:
    """A set of a CPU's features, with the `dots` that they give besides float32's.

    `lanes` counts float32. `cache` is the second-level cache that one core can count on, in bytes: for an
    export, that of a modest CPU of its kind.
    """

    name: str
    architecture: str
    cpu: str
    features: str
    needs: tuple[str, ...]
    lanes: int
    registers: int
    # It shows in a kernel's text, and so need not be in the key of its machine code.
    cache: int = field(repr=False)
    dots: tuple[Dot, ...] = ()

    @property
    def has_scalef(self) -> bool:
        return "avx512f" in self.needs

    def runs(self, form: Format) -> bool:
        return bool(self._dots_for(form))

    def dot_for(self, form: Format) -> Dot:
        """The fastest that holds the format's numbers. For integers, all give the same sums."""
        return max(self._dots_for(form), key=lambda dot: dot.rate)

    def pairs(self, form: Format) -> bool:
        """Whether products take Winograd's inner product. An activation plus a narrow weight still fits the dot."""
        dot = self.dot_for(form)
        return dot.paired_per_cycle > 0 and form.activations.peak + form.weights.peak < dot.right.highest

    def _dots_for(self, form: Format) -> list[Dot]:
        if form.operands is None:
            plain = (dots.FMA, *(dot for dot in self.dots if dot.rows == 1 and not dot.sum.is_float))
            return [d for d in plain if d.left.bits >= form.activations.bits and d.right.bits >= form.weights.bits]
        mixed = (dot for dot in self.dots if dot.right is form.operands and dot.sum.bits == 32)
        return [dot for dot in mixed if dot.rate > dots.FMA.rate * len(form.products)]


class Extension(NamedTuple):
    """Features that some CPUs of a target have. They change only the lower formats, and products of bfloat16.

    `tuning` names features of LLVM's own, which no CPU reports.
    """

    name: str
    needs: tuple[str, ...]
    dots: tuple[Dot, ...]
    tuning: tuple[str, ...] = ()

    def added_to(self, target: Target) -> Target:
        return dataclasses.replace(
            target,
            name=f"{target.name.partition('-')[0]}-{self.name}",
            features=",".join(filter(None, (target.features, *(f"+{name}" for name in self.needs + self.tuning)))),
            needs=(*target.needs, *self.needs),
            dots=(*target.dots, *self.dots),
        )


_AVX2 = ("avx2", "fma", "f16c", "bmi2", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

_EVERY = (
    Target("avx512", "x86_64", "x86-64-v4", "", _AVX512, 16, 32, 1 << 20, (dots.PMADDWD_512, dots.PMADDUBSW_512)),
    Target("avx2", "x86_64", "x86-64-v3", "+fast-gather", _AVX2, 8, 16, 1 << 19, (dots.PMADDWD, dots.PMADDUBSW)),
    Target("neon", "aarch64", "generic", "+neon", (), 4, 32, 1 << 20),
)
TARGETS = {target.name: target for target in _EVERY}

# Without this, LLVM splits most of a tile's `vpdpwssd` in two for their latency, which halves their rate.
_WHOLE_DOTS = ("fast-dpwssd",)
# By the name of the target that they extend, in the order in which CPUs gained them.
EXTENSIONS = {
    "avx512": (
        Extension("vnni", ("avx512vnni",), (dots.DPWSSD, dots.DPBUSD), _WHOLE_DOTS),
        Extension("bf16", ("avx512bf16",), (dots.DPBF16PS,)),
        Extension("amx", ("amx-tile", "amx-bf16", "amx-int8"), (dots.TDPBF16PS, dots.TDPBSSD)),
    ),
    "avx2": (Extension("vnni", ("avxvnni",), (dots.DPWSSD, dots.DPBUSD), _WHOLE_DOTS),),
    "neon": (Extension("dot", ("dotprod",), (dots.SDOT,)), Extension("bf16", ("bf16",), (dots.BFDOT,))),
}


def extended(target: Target, extensions: Iterable[Extension]) -> Target:
    """It is named after the last of them."""
    return functools.reduce(lambda so_far, each: each.added_to(so_far), extensions, target)


# Each target with each of its extensions and all the earlier ones, by name.
EXTENDED = {
    target.name: target
    for base, own in EXTENSIONS.items()
    for target in (extended(TARGETS[base], own[: k + 1]) for k in range(len(own)))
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


@functools.cache
def with_own_cache(target: Target) -> Target:
    """With the size of this machine's cache, where the system tells it."""
    return dataclasses.replace(target, cache=min(max(host.core_cache() or target.cache, _LEAST_CACHE), _MOST_CACHE))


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
