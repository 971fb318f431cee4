"""Counts the communication in a compiled TPU program, from its HLO text."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}$", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)$", re.MULTILINE)
_CALLED = re.compile(r"(?:calls|body|to_apply|\w+_computations?)=(\{[^}]*\}|%[^\s,]+)")
_NAME = re.compile(r"%([^\s,}]+)")
_ARRAY = re.compile(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_BETWEEN_SLICES = re.compile(r'_xla_megascale_transfer_type="(\w+)"')
_OPERATIONS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


@dataclasses.dataclass(frozen=True)
class Collective:
    """All calls of one kind in a step."""

    operation: str
    across_slices: bool
    calls: int
    bytes: int  # of the whole arrays, on one chip: what a gather makes, and what a sum takes


class _Instruction(NamedTuple):
    shape: str
    operation: str
    operands: str
    attributes: str


_Computation = dict[str, _Instruction]


def find_collectives(hlo: str) -> list[Collective]:
    """A call in a loop counts once for each turn."""
    computations, entry = {}, ""
    for is_entry, name, body in _COMPUTATION.findall(hlo):
        computations[name] = {found[0]: _Instruction(*found[1:]) for found in _INSTRUCTION.findall(body)}
        entry = name if is_entry else entry
    calls: Counter[tuple[bool, str]] = Counter()
    sizes: Counter[tuple[bool, str]] = Counter()
    chains = set()
    for name, instruction, turns in _walk(computations, entry, 1):
        if not (kind := _kind(name, instruction)):
            continue
        # One that overlaps with other work is written again in each fusion that it runs beside.
        if chain := re.search(r'chain_id="(\d+)"', instruction.attributes):
            if chain[1] in chains:
                continue
            chains.add(chain[1])
        calls[kind] += turns
        sizes[kind] += turns * _size(instruction, computations[name])
    return [Collective(kind[1], kind[0], calls[kind], sizes[kind]) for kind in sorted(calls)]


def _walk(computations: dict[str, _Computation], name: str, turns: int) -> Iterator[tuple[str, _Instruction, int]]:
    for instruction in computations[name].values():
        yield name, instruction, turns
        inner = _turns(instruction, computations[name], computations) if instruction.operation == "while" else 1
        for called in _NAME.findall(" ".join(_CALLED.findall(instruction.attributes))):
            yield from _walk(computations, called, turns * inner)


def _kind(computation: str, instruction: _Instruction) -> tuple[bool, str] | None:
    """Whether it crosses slices, and its operation. Between slices, data goes through the hosts."""
    operation = instruction.operation.removesuffix("-start")
    if operation == "send" and (transfer := _BETWEEN_SLICES.search(instruction.attributes)):
        return True, transfer[1].lower().replace("_", "-")
    if operation == "all-reduce" and computation.startswith("all-reduce-scatter"):
        return False, "reduce-scatter"  # as a fusion of a sum and a slice
    return (False, operation) if operation in _OPERATIONS else None


def _size(instruction: _Instruction, computation: _Computation) -> int:
    if instruction.operation == "all-gather":
        return _bytes(instruction.shape)
    taken = sum(_bytes(computation[operand].shape) for operand in _NAME.findall(instruction.operands))
    # The start of a gather returns its operands too.
    return _bytes(instruction.shape) - taken if instruction.operation == "all-gather-start" else taken


def _bytes(shape: str) -> int:
    arrays = _ARRAY.findall(shape)
    return sum(
        int(bits or 8) * math.prod(int(size) for size in sizes.split(",") if size) // 8 for bits, sizes in arrays
    )


def _turns(loop: _Instruction, caller: _Computation, computations: dict[str, _Computation]) -> int:
    """Of a loop that counts up to a constant. XLA may have moved its first turns out. Any other loop counts once."""
    condition = computations[_NAME.findall(loop.attributes.partition("condition=")[2])[0]]
    test = next((one for one in condition.values() if one.operation == "compare"), None)
    if test is None:
        return 1
    counter, end = (_source(condition, name) for name in _NAME.findall(test.operands))
    place = re.search(r"index=(\d+)", counter.attributes)
    if end.operation != "constant" or not place:
        return 1
    initial = _source(caller, _NAME.findall(loop.operands)[0])
    first = _source(caller, _NAME.findall(initial.operands)[int(place[1])]) if initial.operation == "tuple" else initial
    return int(end.operands) - (int(first.operands) if first.operation == "constant" else 0)


def _source(computation: _Computation, name: str) -> _Instruction:
    instruction = computation[name]
    if instruction.operation in ("copy", "bitcast"):
        return _source(computation, _NAME.findall(instruction.operands)[0])
    return instruction
