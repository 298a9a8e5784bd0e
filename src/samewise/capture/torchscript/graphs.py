"""A graph of TorchScript as blocks of instructions, each of which knows its line and which values die with it."""

from __future__ import annotations

import functools
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from samewise.capture import private
from samewise.capture.origins import is_machinery
from samewise.errors import Origin

# A scripted node quotes its source, and a traced one lists the stack of Python from the inside out.
_QUOTATION = re.compile(r'^  File "(?P<file>.+)", line (?P<line>\d+)(?:, in (?P<function>\S+))?$', re.MULTILINE)
_MARKED_LINE = re.compile(r"^(.*)\n *~+.*<--- HERE$", re.MULTILINE)
_FRAME = re.compile(r"^(?P<file>\S.*)\((?P<line>\d+)\): (?P<function>\S+)$", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    """Values are known by their numbers. `source` keeps alive the C++ that the instructions point into."""

    inputs: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    source: Any

    def reads(self) -> Iterator[int]:
        for instruction in self.instructions:
            yield from instruction.reads()
        yield from self.outputs


@dataclass
class Instruction:
    """One node. Nothing after it reads the values in `dead`."""

    node: Any
    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    blocks: tuple[Block, ...]
    dead: tuple[int, ...] = ()

    def reads(self) -> Iterator[int]:
        yield from self.inputs
        for block in self.blocks:
            yield from block.reads()

    @functools.cached_property
    def origin(self) -> Origin:
        """The layer is named from the module whose method is running. A line of PyTorch's own is left out."""
        names = re.findall(r"([^.(]+)\([^)]*\)", self.node.getModuleHierarchy())
        layer = ".".join(name for name in names if name not in ("SELF", "INSTANCE_NAME_UNKNOWN"))
        text = self.node.sourceRange()
        quoted = _QUOTATION.search(text)
        for place in [quoted] if quoted else _FRAME.finditer(text):
            file, line = place["file"], int(place["line"])
            # A loaded module names the files of the machine that saved it.
            if not is_machinery(file) and "-packages/torch/" not in file.replace("\\", "/"):
                marked = _MARKED_LINE.search(text)
                source = marked[1] if marked else linecache.getline(file, line)
                return Origin(file, line, place["function"] or "TorchScript", source.strip(), layer)
        return Origin(layer=layer)


def program_of(script: Any) -> Block:
    """What a method or a function does. As in TorchScript's executor, with autocast's casts and without dead code."""
    # Inlining folds constants, and TorchScript keeps the tensors that it makes.
    with torch.inference_mode(False), private.unobserved():
        graph = script.inlined_graph
        private.insert_autocasts(graph)
        private.drop_dead_code(graph)
    return block_of(graph)


def block_of(source: Any) -> Block:
    """Of a graph, or of a block in one."""
    instructions = tuple(
        Instruction(
            node, node.kind(), _numbers(node.inputs()), _numbers(node.outputs()), tuple(map(block_of, node.blocks()))
        )
        for node in source.nodes()
    )
    inputs, outputs = _numbers(source.inputs()), _numbers(source.outputs())
    unread = {*inputs, *(number for each in instructions for number in each.outputs)}.difference(outputs)
    for instruction in reversed(instructions):
        instruction.dead = tuple(unread.intersection((*instruction.reads(), *instruction.outputs)))
        unread.difference_update(instruction.dead)
    return Block(inputs, instructions, outputs, source)


def _numbers(values: Any) -> tuple[int, ...]:
    return tuple(value.unique() for value in values)
