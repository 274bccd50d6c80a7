"""A recorded program as bytes. docs/arrays.md has the format."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from cancho_gpu.arrays.array import Array
from cancho_gpu.arrays.bodies import Body
from cancho_gpu.arrays.graph import RULES, Node, make
from cancho_gpu.arrays.lengths import AxisSize, in_sizes, times
from cancho_gpu.arrays.tracing import Argument, Graph
from cancho_gpu.diagnostics import Refusal
from cancho_gpu.ir.index import BUILD, Index, Var, index
from cancho_gpu.ir.packed import PACKED
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.tile import Precondition
from cancho_gpu.ir.types import DTYPES, DType
from cancho_gpu.runtime.tensors.dlpack import element_type
from cancho_gpu.runtime.tensors.tensor import axis_names

FORMAT_VERSION = 3

# The primitives of format 1, with their attributes. Format 2 adds a call's `linkage`, and some
# functions of a map. Anything else needs format 3.
_IN_FORMAT_1 = {
    "input": "position dtype shape",
    "constant": "values device",
    "number": "value dtype",
    "length": "value",
    "iota": "length",
    "map": "function dtype",
    "view": "shape steps starts",
    "reshape": "shape",
    "parameter": "position dtype",
    "reduce": "count inits which",
    "dot": "batch depth",
    "gather": "shape along picked places",
    "carry": "loop dtype shape",
    "loop": "loop",
    "result": "which",
    "call": "text constants words",
}
_FUNCTIONS_OF_FORMAT_2 = ("mulhi", "exp2", "log2", "expm1", "log1p", "pow", "fma")

_MAGIC = b"cancho-gpu-program "


def to_bytes(graph: Graph) -> bytes:
    """Serialises a graph: a line of JSON, the constants' bytes, and a checksum."""
    numbers = {node: n for n, node in enumerate(graph.nodes)}
    data = bytearray()
    loops = sorted({node.attrs["loop"] for node in graph.nodes if node.op == "loop"})

    def encode(value: Any) -> Any:
        """Turns a value into JSON's types. An array's bytes are appended to `data`."""
        if isinstance(value, Index):
            return {"length": _encode_length(in_sizes(value))}
        if isinstance(value, Array):
            return {"node": numbers[value._node], "axes": value.axes}
        if isinstance(value, Body):
            parameters, results = (
                [numbers[n] for n in x] for x in (value.parameters, value.results)
            )
            return {"parameters": parameters, "results": results}
        if isinstance(value, Packed):
            return {"packed": value.dtype, "shape": value.shape, "parts": encode(value._parts)}
        if isinstance(value, np.ndarray):
            data.extend(value.tobytes())
            return {
                "array": str(element_type(value.dtype)),
                "shape": value.shape,
                "at": len(data) - value.nbytes,
            }
        if isinstance(value, dict):
            if not all(isinstance(key, str) for key in value):
                raise Refusal(
                    "usage", "a program can be saved only if its results' keys are strings"
                )
            return {"dict": {key: encode(each) for key, each in value.items()}}
        if isinstance(value, float):
            return {"float": value.hex()}
        if isinstance(value, DType):
            return {"type": value.name}
        return [*map(encode, value)] if isinstance(value, tuple | list) else value

    def attrs(node: Node) -> dict[str, Any]:
        saved = {key: value for key, value in node.attrs.items() if key != "device"}
        return saved | {"loop": loops.index(saved["loop"])} if "loop" in saved else saved

    nodes = [
        [n.op, [numbers[o] for o in n.operands], attrs(n), n.preconditions] for n in graph.nodes
    ]
    parts = {
        "name": graph.name,
        "nodes": nodes,
        "arguments": graph.arguments,
        "results": graph.results,
    }
    if graph.donated:
        parts["donated"] = graph.donated
    header = json.dumps({key: encode(part) for key, part in parts.items()}, separators=(",", ":"))
    version = 3 if graph.donated else max(map(_first_format_with, graph.nodes), default=1)
    body = b"%s%d\n%s\n%s" % (_MAGIC, version, header.encode(), data)
    return body + zlib.crc32(body).to_bytes(4, "little")


def _first_format_with(node: Node) -> int:
    if node.op not in _IN_FORMAT_1:
        return 3
    if added := node.attrs.keys() - _IN_FORMAT_1[node.op].split():
        return 2 if added == {"linkage"} else 3
    return 2 if node.attrs.get("function") in _FUNCTIONS_OF_FORMAT_2 else 1


def _encode_length(length: Index) -> list[Any]:
    """Encodes a length as `[offset, term...]`. A term is `[k, axis]` or `[k, op, a, b]`."""

    def axis(size: Var) -> list[Any]:
        assert isinstance(size, AxisSize)
        return [size.axis]

    return length.fold(
        constant=lambda n: [n],
        variable=axis,
        total=lambda terms, offset: [offset, *([k, *atom] for atom, k in terms)],
        apply=lambda op, a, b: [op, a, b],
    )


def from_bytes(saved: bytes) -> Graph:
    if not (found := re.match(re.escape(_MAGIC) + rb"([1-9]\d{0,8})\n", saved)):
        raise Refusal("program", "these bytes are not a saved program")
    if (version := int(found[1])) > FORMAT_VERSION:
        message = f"the program has format {version}, and this release reads up to {FORMAT_VERSION}"
        raise Refusal("program-version", message, notes=["help: upgrade cancho-gpu"])
    if zlib.crc32(memoryview(saved)[:-4]) != int.from_bytes(saved[-4:], "little"):
        raise Refusal("program", "the saved program is cut short or changed: its checksum is wrong")
    header, _, data = saved[found.end() : -4].partition(b"\n")
    try:
        return _Reader(data).graph(json.loads(header))
    except (
        Refusal,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        cause = error.message if isinstance(error, Refusal) else repr(error)[:200]
        raise Refusal("program", f"the saved program is malformed: {cause}") from None


class _Reader:
    """Rebuilds a graph from its header. Each node is made again, so its rule checks it."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._nodes: list[Node] = []
        self._sizes: dict[str, AxisSize] = {}

    def graph(self, header: dict[str, Any]) -> Graph:
        for op, operands, attrs, preconditions in header["nodes"]:
            if op not in RULES:
                raise Refusal("program", f"there is no operation {op!r:.40}")
            needed = [Precondition(str(text), slack) for text, slack in self._decode(preconditions)]
            self._nodes.append(
                make(
                    op,
                    *(self._nodes[n] for n in operands),
                    preconditions=needed,
                    **self._decode(attrs),
                )
            )
        arguments = [
            Argument(str(name), array) for name, array in self._decode(header["arguments"])
        ]
        for position, (_, array) in enumerate(arguments):
            node = array._node
            is_plain = all(n.is_constant or isinstance(n.atom, AxisSize) for n in node.shape)
            if not is_plain or (node.op, node.attrs["position"]) != ("input", position):
                raise Refusal("program", f"argument {position} is no input")
        donated = self._decode(header.get("donated", []))
        if not all(type(at) is int and 0 <= at < len(arguments) for at in donated):
            raise Refusal("program", "what is donated is no argument")
        graph = Graph(str(header["name"]), arguments, self._decode(header["results"]), donated)
        if {*self._sizes.values()} - {*graph.sizes}:
            raise Refusal("program", "a length belongs to no argument")
        return graph

    def _decode(self, value: Any) -> Any:
        match value:
            case list():
                return tuple(map(self._decode, value))
            case {"length": terms}:
                return self._decode_length(terms)
            case {"node": int(number), "axes": axes} if len(axes) == len(self._nodes[number].shape):
                return Array(self._nodes[number], axis_names(axes))
            case {"parameters": parameters, "results": results}:
                return Body(*([self._nodes[n] for n in each] for each in (parameters, results)))
            case {"packed": name, "shape": shape, "parts": parts}:
                return _packed(name, shape, self._decode(parts))
            case {"array": name, "shape": shape, "at": int(at)}:
                return np.ndarray(shape, DTYPES[name].numpy, self._data, at).copy()
            case {"dict": dict(entries)}:
                return {key: self._decode(each) for key, each in entries.items()}
            case {"float": text}:
                return float.fromhex(text)
            case {"type": name}:
                return DTYPES[name]
            case None | int() | str():
                return value
        raise Refusal("program", f"{value!r:.40} is no value")

    def _decode_length(self, terms: Sequence[Any]) -> Index:
        total = index(int(terms[0]))
        for k, name, *sides in terms[1:]:
            if sides:
                term = (times if name == "mul" else BUILD[name])(*map(self._decode_length, sides))
            else:
                term = self._sizes.setdefault(name, AxisSize(name)).index
            total += term * int(k)
        return total


def _packed(name: str, shape: Sequence[int], parts: Sequence[Any]) -> Packed:
    count = len(PACKED[name].parts)
    gain = parts[count].view(np.float32) if parts[count:] else None
    return Packed(
        name, *(part.reshape(*shape[:-1], part.shape[-1]) for part in parts[:count]), gain=gain
    )
