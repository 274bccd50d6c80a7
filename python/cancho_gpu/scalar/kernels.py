"""The `.chx` file of a translated function: its tensors, its grid, and the report of a fault.

A function that cannot raise is one kernel. Any other is a plan of two. In the first, each instance
takes a strip of the elements, and stops at its first fault, which it notes in its own column of
`reports`. The second copies the first such column to the program's record.
"""

from __future__ import annotations

from collections.abc import Sequence

from cancho_gpu.arrays.faults import RECORD_WORDS
from cancho_gpu.ir.types import I32
from cancho_gpu.scalar.call_stack import CallStack
from cancho_gpu.scalar.containers import Containers
from cancho_gpu.scalar.kernel_text import RegisterPrinter, indented
from cancho_gpu.scalar.liveness import RegisterLiveness
from cancho_gpu.scalar.registers import (
    Code,
    LaneInstruction,
    MaskedLoop,
    Operand,
    assigned,
    walk,
    zero,
)

_CPU_STRIPS, _GPU_STRIPS = 512, 4096
_STACK_LANES = 32  # a stack's shape, and so its kernel's lanes, is the same on every target
_STACK_BYTES = 32 << 20  # fewer strips run if their stacks would take more
_LONG_RECURSION = 1 << 24  # turns, past which the steps of all lanes may not fit in an i32


class ScalarKernel:
    """Writes the file for the code that `out` holds, whose lanes end with `results`."""

    def __init__(self, name: str, out: Containers, code: Code, results: Sequence[Operand]) -> None:
        self._name, self._out, self._results = name, out, results
        registers = (out.error, out.turns, out.stack_pointer, *out.words)
        code = [*(LaneInstruction(x, "copy", [zero(x.dtype)]) for x in registers), *code]
        is_long = out.limits.turns > _LONG_RECURSION
        stack = CallStack(RegisterLiveness(code, results), out.stack_pointer, is_long)
        self._code = stack.without_calls(code)
        self._slots, self._frames = stack.slots, out.limits.depth + 1
        frame_bytes = sum(dtype.size * count for dtype, count in self._slots.items())
        stack_bytes = max(frame_bytes * self._frames * _STACK_LANES, 1)
        self._most_strips = min(max(_STACK_BYTES // stack_bytes, 8), _GPU_STRIPS)

    def text(self) -> str:
        lines = self._plan() if self._out.sites else self._single_kernel()
        return "\n".join(lines) + "\n"

    def _head(self, sizes: str) -> list[str]:
        """The declarations that the plan and its first kernel share."""
        out = self._out
        lines = [f"dyn {', '.join([sizes, *(f'n_{name}' for name in out.tables)])}"]
        for name, array in out.inputs.items():
            length = f"n_{name}" if name in out.tables else "n" if array.axes else "1"
            lines.append(f"in  {name}: {array._node.dtype}[{length}]")
        lines += [f"out y{n}: {result.dtype}[n]" for n, result in enumerate(self._results)]
        for dtype, count in self._slots.items():
            strips = f"min({self._most_strips}, cdiv(n, {_STACK_LANES}))"
            shape = f"{strips}, {self._frames}, {count}, {_STACK_LANES}"
            lines.append(f"out stack_{dtype}: {dtype}[{shape}]")
        return lines

    def _lanes(self) -> RegisterPrinter:
        """The work on the elements from `at`, with its tiles not yet dropped."""
        printer = RegisterPrinter(RegisterLiveness(self._code, self._results), self._frames)
        printer.block(self._code)
        for n, result in enumerate(self._results):
            printer.lines.append(f"store {printer.copy(result)} -> y{n}[at] clip")
        return printer

    def _schedules(self, name: str, has_strips: bool) -> list[str]:
        """Lanes in a loop wait for the slowest, so there are few: a warp, or some vectors."""
        loops = [each for each in walk(self._code) if isinstance(each, MaskedLoop)]
        is_wide = any(x.dtype.size == 8 and x not in self._out.words for x in assigned([*loops]))
        cpu, gpu = (8 if is_wide else 16, 32) if loops else (256, 256)
        lines = []
        for target, lanes, strips in ("cpu", cpu, _CPU_STRIPS), ("nvidia-ada", gpu, _GPU_STRIPS):
            keys = [f"w {_STACK_LANES if self._slots else lanes}"]
            keys += [f"strips {min(strips, self._most_strips)}"] if has_strips else []
            keys += [f"threads {lanes}"] if target != "cpu" else []
            lines += ["", f"schedule {name} for {target} {{ {', '.join(keys)} }}"]
        return lines

    def _single_kernel(self) -> list[str]:
        printer = self._lanes()
        printer.drop()
        body = ["grid g over cdiv(n, w)", "let at = g * w", *printer.lines]
        return [
            *_definition(f"algo {self._name}()", [*self._head("n"), "tile w"], body),
            *self._schedules(self._name, has_strips=False),
        ]

    def _plan(self) -> list[str]:
        out, name, printer = self._out, self._name, self._lanes()
        rows = 2 + len(out.words)
        reports, fault = f"reports: i64[{rows}, {_GPU_STRIPS}]", f"fault: i64[{RECORD_WORDS}]"
        error = printer.text(out.error)
        words = [f"wrap(i64, {error})", "iota(i64[w], 0) + at", *map(printer.copy, out.words)]
        printer.lines += [
            f"let failed = {error} != 0",
            "let is_clear = if any(&failed) with is_clear {",
            f"  pick lane under w from reduce_min(where(&failed, iota({I32}[w], 0), w), 0)",
            *(f"  store slice({x}, [lane ; 1]) -> reports[{n}, g]" for n, x in enumerate(words)),
            "  yield not(is_clear)",
            "}",
            "drop failed",
        ]
        printer.drop()
        lanes = [
            "grid g over min(strips, cdiv(n, w))",
            "let is_clear = load fault[0 ; 1] == 0",
            "let is_clear = for k in share(cdiv(n, w), g, strips) with is_clear while &is_clear {",
            *indented(["let at = k * w", *printer.lines, "yield is_clear"]),
            "}",
            "drop is_clear",
        ]
        first = [
            f"let failed = load reports[0, 0 ; {_GPU_STRIPS}] != 0",
            "if any(&failed) {",
            f"  let strip = where(&failed, iota(i32[{_GPU_STRIPS}], 0), {_GPU_STRIPS})",
            f"  pick g under {_GPU_STRIPS} from reduce_min(strip, 0)",
            "  store full(i64[1], tag) -> fault[0]",
            f"  store reshape(load reports[0, g ; {rows}, 1], [{rows}]) -> fault[1]",
            "}",
            "drop failed",
        ]
        stacks = [f"stack_{dtype}" for dtype in self._slots]
        written = [*(f"y{n}" for n in range(len(self._results))), *stacks, "reports"]
        launches = [
            f"temp {reports}",
            f"{name}_lanes({', '.join([*out.inputs, 'fault'])} -> {', '.join(written)})",
            f"{name}_fault(reports -> fault)",
        ]
        head = [*self._head("n"), f"in  {fault}", f"out {reports}", "tile w, strips"]
        return [
            *(f"// fault {n}: {_comment(site.name, site.place)}" for site, n in out.sites.items()),
            *_definition(f"algo {name}_lanes()", head, lanes),
            *self._schedules(f"{name}_lanes", has_strips=True),
            "",
            *_definition(
                f"algo {name}_fault()", ["dyn tag", f"in  {reports}", f"out {fault}"], first
            ),
            "",
            *_definition(f"plan {name}()", [*self._head("n, tag"), f"out {fault}"], launches),
        ]


def _definition(first_line: str, head: Sequence[str], body: Sequence[str]) -> list[str]:
    return [first_line, *indented(head), "{", *indented(body), "}"]


def _comment(name: str, place: str) -> str:
    """A site without its file, so that the text, and with it the cached kernel, is portable."""
    return ascii(f"{name.partition('(')[0]}, {place.rpartition(', ')[2]}")[1:-1]
