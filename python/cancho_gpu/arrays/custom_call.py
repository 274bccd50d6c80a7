"""The primitive that runs a hand-written kernel."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cancho_gpu.arrays.faults import RECORD, FaultTable
from cancho_gpu.arrays.graph import Node, ValueType, make, rule
from cancho_gpu.arrays.kernel_files import Constants, Linkage, entry_of
from cancho_gpu.arrays.lengths import shown, times
from cancho_gpu.compiler import builtin
from cancho_gpu.diagnostics import Refusal, listed
from cancho_gpu.frontend.lexer import tokenize
from cancho_gpu.ir.index import BUILD, Index, Var, index
from cancho_gpu.ir.packed import PackedType
from cancho_gpu.ir.targets import TARGETS
from cancho_gpu.ir.tile import Precondition, Real, TensorParam, sizes_shown
from cancho_gpu.ir.tile_plan import Entry
from cancho_gpu.ir.types import DType
from cancho_gpu.runtime.arguments import as_value, refuse_unknown

_KERNELS = Path(__file__).parent / "kernels"


def library_text(name: str) -> str:
    """The text of one of our own kernels that has no constants."""
    return builtin(_KERNELS / f"{name}.chx").module.source.text


def library(name: str, **constants: object) -> str:
    """The text of one of our own kernels, with its constants written in.

    So it stands alone, as the kernels that are generated do: `Recorded.chx` gives text that passes
    `check` with no settings.
    """
    algo = builtin(_KERNELS / f"{name}.chx").algo
    source = algo.name.span.source
    tokens = tokenize(source)
    done = next(token.span.end for token in tokens if token.text == ")")  # of the constants' list
    pieces = [f"algo {name}"]
    for token in tokens:
        if token.text in constants and token.span.start >= done:
            pieces += [source.text[done : token.span.start], str(constants[token.text])]
            done = token.span.end
    return "".join([*pieces, source.text[done:]])


def call_library(
    file: str,
    entry: str,
    *operands: Node,
    given: Mapping[str, Index | float] = {},
    **constants: DType | float,
) -> list[Node]:
    """The arrays that an algo or a plan of one of our own files writes."""
    settings = [(name, str(v) if isinstance(v, DType) else v) for name, v in constants.items()]
    text = standalone_text(_KERNELS / f"{file}.chx")
    return call(text, *operands, constants=settings, given=given, linkage=Linkage(entry))


@functools.cache
def standalone_text(file: Path) -> str:
    """A file's text after that of the files which it uses, so that it stands alone."""
    template = builtin(file)
    text = "\n".join(source.text for source in (*template.used, template.module.source))
    return re.sub(r'^use ".*"\n', "", text, flags=re.MULTILINE)


def call(
    text: str,
    *operands: Node,
    constants: Constants = (),
    given: Mapping[str, Index | float] = {},
    linkage: Linkage | None = None,
    faults: FaultTable | None = None,
) -> list[Node]:
    """The arrays that the kernel writes. Run-time sizes that are not `given` are the operands'."""
    # The attribute is left out if it says nothing, so that older releases can load the program.
    optional: dict[str, Any] = {"linkage": linkage} if linkage and any(linkage) else {}
    optional |= {"faults": faults} if faults else {}
    function = entry_of(text, tuple(constants), TARGETS["cpu"], optional.get("linkage", ()))
    names = [value.name for value in function.dyn]
    refuse_unknown(given, names)
    lengths = sizes_shown((tensor.shape, x.shape) for tensor, x in _passed(function, operands))
    values = {**{size.name: length for size, length in lengths.items()}, **given}
    if missing := [name for name in names if name not in values]:
        raise Refusal("unbound", f"the run-time value `{missing[0]}` is needed")
    words = tuple(
        as_value(v, values[v.name]) if isinstance(v, Real) else values[v.name] for v in function.dyn
    )
    sizes = _sizes(function, words)
    preconditions = [
        Precondition(f"`{size.name}` is not negative", value) for size, value in sizes.items()
    ]
    for quoted, slack in function.preconditions:
        preconditions.append(Precondition(f"`{quoted}`", _in_terms_of(slack, sizes)))
    node = make(
        "call",
        *operands,
        text=text,
        constants=tuple(constants),
        words=words,
        preconditions=preconditions,
        **optional,
    )
    return [make("result", node, which=which) for which in range(len(node.types))]


@rule
def _call(
    *operands: Node,
    text: str,
    constants: Constants,
    words: Sequence[Index | float],
    linkage: Sequence[Any] = (),
    faults: Sequence[Any] = (),
) -> list[ValueType]:
    function = entry_of(text, tuple(constants), TARGETS["cpu"], linkage)
    sizes = _sizes(function, words)
    shapes = {t: tuple(_in_terms_of(dim, sizes) for dim in t.shape) for t in function.tensors}
    for tensor, operand in _passed(function, operands):
        if operand.shape != shapes[tensor]:
            here, found = (listed(map(shown, shape)) for shape in (shapes[tensor], operand.shape))
            message = f"`{tensor.name}` is {tensor.type}, here {here}, but its array is {found}"
            raise Refusal("shape", message)
    if not (types := [ValueType(t.dtype, shapes[t]) for t in function.tensors if t.is_written]):
        raise Refusal("usage", "the kernel writes nothing")
    if faults and (types[-1] != RECORD or not FaultTable.of(faults).sites):
        raise Refusal("usage", "the kernel has no record of a fault")
    return types


def _passed(function: Entry, operands: Sequence[Node]) -> list[tuple[TensorParam, Node]]:
    """Pairs the kernel's inputs with the operands, whose dtypes and ranks must suit them."""
    tensors = [tensor for tensor in function.tensors if tensor.is_given]
    if len(tensors) != len(operands):
        names = ", ".join(tensor.name for tensor in tensors)
        raise Refusal(
            "usage", f"the kernel takes {len(tensors)} arrays ({names}), not {len(operands)}"
        )
    for tensor, operand in (pairs := list(zip(tensors, operands, strict=True))):
        held = str(operand.dtype)
        if isinstance(tensor.dtype, PackedType) and operand.op == "constant":
            held = str(operand.attrs["values"].dtype)
        if held != tensor.dtype.name:
            raise Refusal("type", f"`{tensor.name}` is {tensor.type}, but its array holds {held}")
        if len(tensor.shape) != len(operand.shape):
            message = (
                f"`{tensor.name}` is {tensor.type}, but its array has {len(operand.shape)} axes"
            )
            raise Refusal("shape", message)
    return pairs


def _sizes(function: Entry, words: Sequence[Index | float]) -> dict[Var, Index]:
    sizes = {}
    for value, word in zip(function.dyn, words, strict=True):
        if isinstance(value, Var) != isinstance(word, Index):
            raise Refusal("type", f"`{value.name}` cannot be {word!r}")
        if isinstance(value, Var) and isinstance(word, Index):
            sizes[value] = word
    return sizes


def _in_terms_of(value: Index, sizes: Mapping[Var, Index]) -> Index:
    """An index over a kernel's run-time sizes, as a length in the program."""
    return value.fold(
        constant=index,
        variable=sizes.__getitem__,
        total=lambda terms, offset: sum((term * k for term, k in terms), index(offset)),
        apply=lambda op, a, b: times(a, b) if op == "mul" else BUILD[op](a, b),
    )
