"""Reads a program that XLA has compiled for a GPU: the bytes that it moves, and what it launches."""

import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "after-all", "partition-id"}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}


class Instruction(NamedTuple):
    name: str
    size: int  # of its result, in bytes
    opcode: str
    operands: list[str]
    attributes: str
    text: str

    def called(self, key):
        return re.findall(r"%([\w.-]+)", re.search(key + r"=(\{.*?\}|\S+)", self.attributes)[1])

    @property
    def branches(self):
        if "branch_computations" in self.attributes:
            return self.called("branch_computations")
        return self.called("true_computation") + self.called("false_computation")

    @property
    def is_pallas(self):
        return self.opcode == "custom-call" and bool(re.search(r'custom_call_target="[^"]*(triton|mosaic)', self.text))


class Hlo:
    def __init__(self, compiled):
        self.computations = {}
        for line in (compiled if isinstance(compiled, str) else compiled.as_text()).splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                instructions = self.computations[header[2]] = {}
                if header[1]:
                    self.entry = header[2]
            elif found := _INSTRUCTION.match(line):
                name, shape, opcode, operands, attributes = found.groups("")
                operands = re.findall(r"%([\w.-]+)", operands)
                instructions[name] = Instruction(name, _size(shape), opcode, operands, attributes, line)

    def bytes_moved(self, computation=None):
        """Read or written by XLA's own kernels, in the costliest branch of each conditional.

        A Pallas kernel is left out. It is given the whole KV cache or all experts, and reads what its plan names.
        """
        instructions = self.computations[computation or self.entry]
        return sum(self.cost(one, instructions) for one in instructions.values())

    def cost(self, one, instructions):
        if one.opcode in _FREE or one.opcode.endswith("-done") or one.is_pallas:
            return 0
        if one.opcode == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', one.attributes)
            assert trips, f"{one.name} is a loop of unknown length"
            return int(trips[1]) * self.bytes_moved(*one.called("body"))
        if one.opcode == "conditional":
            return max(map(self.bytes_moved, one.branches))
        if one.opcode == "call":
            return self.bytes_moved(*one.called("to_apply"))
        if one.opcode in ("fusion", "fusion-start"):
            return self._fusion_cost(self.computations[one.called("calls")[0]])
        if one.opcode == "async-start":
            return self.bytes_moved(*one.called("calls"))
        if one.opcode in _READS_A_PART:
            return 2 * one.size
        if one.opcode in _UPDATE_OPERAND:
            return 2 * instructions[one.operands[_UPDATE_OPERAND[one.opcode]]].size
        return one.size + sum(instructions[name].size for name in one.operands)

    def _fusion_cost(self, fused):
        *_, root = fused.values()
        if root.is_pallas:  # XLA gives it the address of an operand's slice
            return 0

        def read(value):
            total = 0
            for user in (one for one in fused.values() if value.name in one.operands):
                is_source = user.operands[0] == value.name
                if user.opcode == "bitcast":
                    total += read(user)
                elif user.opcode == "convert" and user is not root:  # it converts only what its users read
                    total += read(user) * value.size // user.size
                elif user.opcode in _READS_A_PART and is_source:
                    total += user.size
                elif not (user.opcode in _UPDATE_OPERAND and is_source):  # which is updated in place
                    total += value.size
            return min(total, value.size)

        def written(value):
            if value.opcode in ("tuple", "bitcast"):
                return sum(written(fused[name]) for name in value.operands)
            if value.opcode in _UPDATE_OPERAND:
                return fused[value.operands[_UPDATE_OPERAND[value.opcode]]].size
            return value.size

        return written(root) + sum(read(one) for one in fused.values() if one.opcode == "parameter")


def bytes_moved(compiled):
    return Hlo(compiled).bytes_moved()


class Launch(NamedTuple):
    kind: str  # as XLA names its thunks: kCustomKernel, kConditional, kWhile, ...
    is_in_graph: bool
    text: str


def launches(dump_folder):
    """In order, from what the compiler wrote to its `xla_dump_to`."""
    [path] = dump_folder.glob("*thunk_sequence_after_thunk_passes.txt")
    found = []
    graph_indent = None
    for indent, kind, text in re.findall(r"^( *)\d+: (k\w+)(.*)", path.read_text(), re.MULTILINE):
        if graph_indent is not None and len(indent) <= graph_indent:
            graph_indent = None
        if kind == "kCommandBuffer" and graph_indent is None:
            graph_indent = len(indent)
        found.append(Launch(kind, graph_indent is not None, text))
    return found


def _size(shape):
    arrays = _ARRAY.findall(shape)
    return sum(int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sides))) // 8 for _, bits, sides in arrays)
