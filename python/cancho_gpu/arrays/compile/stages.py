"""Cuts a graph into kernels, as few as will do, and puts them in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from cancho_gpu.arrays.compile.coalescing import coalesced
from cancho_gpu.arrays.compile.folds import costly_factors
from cancho_gpu.arrays.compile.inlining import inlined
from cancho_gpu.arrays.compile.kernel import Fused, fuse
from cancho_gpu.arrays.compile.memory import shrinking_first
from cancho_gpu.arrays.compile.steps import (
    FAULT_RECORD,
    Branches,
    Materialized,
    Repeat,
    Stage,
    Step,
)
from cancho_gpu.arrays.compile.tiling import NeedsMaterializing
from cancho_gpu.arrays.faults import STOP_AT_FAULT, FaultTable
from cancho_gpu.arrays.graph import Node, loop_operands, make, topological_order, zeros
from cancho_gpu.arrays.kernel_files import Linkage, entry_of
from cancho_gpu.ir.packed_array import Packed
from cancho_gpu.ir.targets import TARGETS, Target
from cancho_gpu.ir.tile import TensorParam
from cancho_gpu.ir.tile_plan import Entry
from cancho_gpu.launches import filled_tensors

_GIVEN = ("input", "constant", "carry", "result")
_DEEPEST = 64  # operations in a chain within one kernel
_MAX_TENSORS = 28  # Metal binds few more


def _copy(node: Node, loops: frozenset[int] | None = None) -> Node:
    copy = make("map", node, function="copy")
    return copy if loops is None else replace(copy, loops=loops)


class Stages:
    """A program's kernels for one target, in order.

    `steps` are the launches and loops, which leave each of the program's results in its entry of
    `results`. Everything starts out fused, and a node is materialised only if some kernel needs it.
    """

    def __init__(
        self, outputs: Sequence[Node], target: Target, donated: Collection[Node] = ()
    ) -> None:
        self._target = target
        # Tiles decide the order of sums, so in `strict` all targets run the least one's kernels.
        self._tiled_for = TARGETS["webgpu"] if target.is_strict else target
        self._before: dict[Node, list[Node]] = {}  # what a call or a loop needs done
        self._moved: dict[Node, Materialized] = {}  # copies that are written in another's place
        self._stored: set[Node] = set()
        roots, self.results = list[Node](), list[Materialized]()
        for node in inlined(outputs, self._tiled_for):
            if (array := self._array_of(node)).op in ("input", "constant") or array in self.results:
                node = _copy(node)
            roots.append(_unshaped(node))
            self.results.append(self._array_of(node))
        self._order = topological_order(roots, self._sources)
        self._users: dict[Node, set[Node]] = {}
        for node in self._order:
            for source in self._sources(node):
                self._users.setdefault(source, set()).add(node)
        self._factors = {x for node in self._order for x in costly_factors(node)}
        self._stored.update(roots, self._factors)
        self._cut_long_chains()
        needed = set(self._stored)  # however the kernels are cut
        work = self._without_dead_stores(self._merged(self._kernels()), needed)
        steps = shrinking_first(self._in_regions(work), self.results)
        kinds = {array: node.types[0] for array, node in zip(self.results, outputs, strict=True)}
        self.steps, self.results = coalesced(steps, kinds, {*map(self._array_of, donated)})

    def _cut_long_chains(self) -> None:
        """Materialises nodes so that no kernel is too deep, or reads too many tensors."""
        depths, reads = Counter[Node](), dict[Node, set[Node]]()
        for node in self._order:
            depth = max((depths[x] for x in self._sources(node)), default=0) + 1
            own = set[Node]().union(*(reads[x] for x in self._sources(node)))
            is_long = node.op == "map" and (depth > _DEEPEST or len(own) > _MAX_TENSORS // 3)
            if node.op in _GIVEN or is_long:
                self._stored.add(node)
            if node in self._stored or node in self._before:
                depth, own = 0, {node}
            depths[node] = depth + 4 if node.op in ("reduce", "dot") else depth
            reads[node] = own

    def _array_of(self, node: Node) -> Materialized:
        node = _unshaped(node)
        if node.op == "result":
            whole, which = node.operands[0], node.attrs["which"]
            if whole.op != "loop":
                return Materialized((whole, which), node.types[0])
            node = loop_operands(whole.operands)[1][which]
        return self._moved.get(node) or Materialized(node, node.types[0])

    def _sources(self, node: Node) -> Sequence[Node]:
        needs = {"call": self._for_call, "loop": self._for_loop, "branches": self._for_branches}
        if node.op in needs and node not in self._before:
            self._before[node] = needs[node.op](node)
            self._stored.update(self._before[node])
        return self._before.get(node, node.arrays)

    def _for_loop(self, loop: Node) -> list[Node]:
        firsts, carries, nexts = loop_operands(loop.operands)
        within = loop.loops | {loop.attrs["loop"]}
        starts, nexts = [_copy(n, loop.loops) for n in firsts], [_copy(n, within) for n in nexts]
        returns = [_copy(node) for node in nexts]  # only once all have been computed
        self._moved |= zip(starts + returns, map(self._array_of, [*carries] * 2), strict=True)
        return starts + nexts + returns

    def _for_branches(self, choice: Node) -> list[Node]:
        regions = choice.attrs["regions"]
        needed, values = (
            list(choice.operands[: len(regions)]),
            iter(choice.operands[len(regions) :]),
        )
        for region in regions:
            for which, kind in enumerate(choice.types):
                needed.append(_copy(next(values), choice.loops | {region}))
                self._moved[needed[-1]] = Materialized((choice, which), kind)
        return needed

    def _for_call(self, call: Node) -> list[Node]:
        function, operands, needed = self._function(call), iter(call.operands), []
        written, filled = [t for t in function.tensors if t.is_written], self._filled(call)
        for tensor in function.tensors:
            if not tensor.is_written:
                needed.append(_unshaped(next(operands)))
            elif tensor.is_given or tensor not in filled:
                kind = call.types[which := written.index(tensor)]
                needed.append(_copy(next(operands) if tensor.is_given else zeros(kind), call.loops))
                self._moved[needed[-1]] = Materialized((call, which), kind)
        return needed

    def _filled(self, call: Node) -> Collection[TensorParam]:
        """The tensors that need no clearing. A call that may fault fills its results, or raises."""
        function = self._function(call)
        return function.tensors if "faults" in call.attrs else filled_tensors(function)

    def _function(self, call: Node) -> Entry:
        attrs = call.attrs
        linkage = attrs.get("linkage", ())
        return entry_of(attrs["text"], tuple(attrs["constants"]), self._target, linkage)

    def _kernels(self) -> dict[Node, Fused]:
        """A kernel for each materialised node. It materialises more until all can be written."""
        kernels: dict[Node, Fused] = {}
        while True:
            count = len(self._stored)
            for node in reversed(self._order):
                if node in self._stored and node.op not in _GIVEN and 0 not in node.shape:
                    if node not in kernels or kernels[node].computed & self._stored - {node}:
                        kernels[node] = self._kernel(node)
            if count == len(self._stored):
                folds = Counter(node for kernel in kernels.values() for node in kernel.folds)
                for node, kernel in kernels.items():  # a loop would repeat one from outside it
                    folds.update(fold for fold in kernel.folds if _region(fold) != _region(node))
                if not (twice := [node for node in self._order if folds[node] > 1]):
                    return kernels
                for node in twice:
                    self._store(node)

    def _kernel(self, node: Node) -> Fused:
        while True:
            try:
                return fuse([node], self._stored, self._tiled_for)
            except NeedsMaterializing as needed:
                self._store(needed.node)

    def _store(self, node: Node) -> None:
        """Materialises a node, after any elementwise work on it alone that would be repeated."""
        node = _unshaped(node)
        assert node not in self._stored
        while node.op in ("map", "dot", "reduce") and len(users := self._users[node]) == 1:
            (user,) = users
            is_alike = (user.op, user.shape, user.loops) == ("map", node.shape, node.loops)
            if not is_alike or user in self._stored:
                break
            node = user
        self._stored.add(node)

    def _merged(self, kernels: dict[Node, Fused]) -> list[Fused | Node]:
        """The work in order. Neighbours of one shape that share an array become one kernel."""
        work: list[Fused | Node] = []
        for node in self._order:
            if node in kernels and work and isinstance(last := work[-1], Fused):
                if both := self._together(last, kernels[node]):
                    work[-1] = both
                    continue
            if node in kernels or node in self._before:
                work.append(kernels.get(node, node))
        return work

    def _together(self, first: Fused, second: Fused) -> Fused | None:
        nodes = [*first.results, *second.results]
        is_alike = len({(node.shape, node.loops) for node in nodes}) == 1
        count = len({*first.tensors, *second.tensors})
        if not is_alike or count > _MAX_TENSORS // 2 or any(n in self._moved for n in nodes):
            return None
        if self._is_copy(first) or self._is_copy(second):  # it may yet be removed
            return None
        if any(x.op == "gather" for x in self._factors.intersection(first.results, second.tensors)):
            return None  # the product would take one row at a time
        try:
            is_related = set(first.tensors) & set(second.tensors)
            return fuse(nodes, self._stored, self._tiled_for) if is_related else None
        except NeedsMaterializing:
            return None

    def _without_dead_stores(
        self, work: Sequence[Fused | Node], needed: Collection[Node]
    ) -> Iterator[Fused | Node]:
        """The work, without storing an array whose readers have all joined its own kernel."""
        read = set(needed)
        for kernel in (each for each in work if isinstance(each, Fused)):
            read.update(map(_unshaped, kernel.tensors[: -len(kernel.results)]))
        for each in work:
            if isinstance(each, Fused) and (dead := set(each.results) - read):
                with suppress(NeedsMaterializing):
                    live = [node for node in each.results if node not in dead]
                    each = fuse(live, self._stored - dead, self._tiled_for) if live else each
            yield each

    def _is_copy(self, kernel: Fused) -> bool:
        """Whether all that a kernel does is to copy an array that is in memory."""
        (node, *others), source = kernel.results, _unshaped(kernel.tensors[0])
        if others or node.attrs.get("function") != "copy":
            return False
        is_packed = isinstance(source.attrs.get("values"), Packed)
        return source is _unshaped(node.operands[0]) and not is_packed

    def _in_regions(self, work: Iterable[Fused | Node]) -> list[Step]:
        """The work as steps, each in the innermost loop or branch that it belongs to."""
        regions: dict[int, list[Step]] = {-1: []}
        for each in work:
            step: Step
            if isinstance(each, Fused):
                step = self._fused(each)
            elif each.op == "call":
                step = self._call(each)
            elif each.op == "branches":
                arms = [regions.pop(region, []) for region in each.attrs["regions"]]
                step = Branches([*map(self._array_of, each.operands[: len(arms)])], arms)
            else:
                flag = self._array_of(loop_operands(each.operands)[1][0])
                body = regions.pop(each.attrs["loop"])
                if "count" not in each.attrs and any("faults" in x.attrs for x in self._order):
                    stop = entry_of(STOP_AT_FAULT, (), self._target)
                    body.append(Stage(STOP_AT_FAULT, (), stop, [FAULT_RECORD, flag], (), ()))
                step = Repeat(each.attrs.get("count", flag), body)
            region = _region(each.results[0] if isinstance(each, Fused) else each)
            regions.setdefault(region, []).append(step)
        return regions[-1]

    def _fused(self, kernel: Fused) -> Stage:
        function = entry_of(kernel.text, (), self._target)
        arrays = [self._array_of(node) for node in kernel.tensors]
        sizes, results = [size.index for size in kernel.sizes], arrays[-len(kernel.results) :]
        is_copy = self._is_copy(kernel)
        return Stage(kernel.text, (), function, arrays, sizes, results, is_copy=is_copy)

    def _call(self, call: Node) -> Stage:
        function, operands = self._function(call), map(self._array_of, call.operands)
        results, arrays = (Materialized((call, n), kind) for n, kind in enumerate(call.types)), []
        for tensor in function.tensors:
            if tensor.is_written:
                arrays.append(next(results))
                if tensor.is_given:  # it has been copied to where its result is
                    next(operands)
            else:
                arrays.append(next(operands))
        attrs = call.attrs
        linkage = Linkage(*attrs.get("linkage", ()))
        filled = {tensor for tensor in self._filled(call) if not tensor.is_given}
        overwritten = [a for t, a in zip(function.tensors, arrays, strict=True) if t in filled]
        text, constants, words = attrs["text"], attrs["constants"], attrs["words"]
        if faults := attrs.get("faults") and FaultTable.of(attrs["faults"]):
            arrays[-1] = FAULT_RECORD
        return Stage(text, constants, function, arrays, words, overwritten, linkage, faults=faults)


def _region(node: Node) -> int:
    """The id of the innermost loop or branch that a node is in, or -1."""
    return max(node.loops, default=-1)


def _unshaped(node: Node) -> Node:
    """The node behind any reshapes, which in memory is the same bytes."""
    while node.op == "reshape":
        node = node.operands[0]
    return node
