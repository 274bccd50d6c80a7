"""Kernels as PyTorch's custom operators."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cancho_gpu.diagnostics import Refusal, suggestion
from cancho_gpu.frontend import syntax as ast
from cancho_gpu.frontend.infer_constants import names_in, wrong_count
from cancho_gpu.frontend.notices import constant_names
from cancho_gpu.ir.index import Var
from cancho_gpu.ir.targets import TARGETS, require_math_tier
from cancho_gpu.ir.types import U64
from cancho_gpu.program import Kernel, Program
from cancho_gpu.pytorch.batches import Batches
from cancho_gpu.pytorch.guards import guard
from cancho_gpu.runtime.arguments import one_or_tuple
from cancho_gpu.runtime.tensors import dlpack


def torch_op(
    name: str,
    forward: Program | Kernel,
    backward: Program | Kernel | None = None,
    *,
    constants: Mapping[str, float | str] | None = None,
    math: str = "exact",
    batch: str | None = None,
) -> Any:
    """Registers `forward` as the `torch.library` operator `name`, such as "mine::scale".

    The operator takes the `in` and `inout` tensors, and then the numbers that neither their shapes
    nor `constants` give. `backward` reads any of those tensors and of the results, by their names,
    and a result `y`'s gradient as `dy` or `grad_y`; it writes an input `x`'s as `dx` or `grad_x`.

    Tensors may have leading batch axes. The kernel runs once for each element of the batch, or once
    in all if `batch` names a run-time size whose rows it treats independently.
    """
    require_math_tier(math)
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII)):
        raise Refusal("usage", f'an operator has a name such as "mine::scale", not {name!r:.40}')
    if not isinstance(constants, Mapping | None):
        raise Refusal("usage", "`constants` must be a dict from constants' names to values")
    operation = _Operator(forward, constants or {}, math, batch)
    if batch is not None:
        _require_rows(operation, batch)
    gradient = None
    if backward is not None:
        gradient = _Gradient(operation, _Operator(backward, operation.constants, math, batch))
    operator = operation.register(name)
    if gradient:
        gradient.register(operator, f"{name}_backward")
    return operator


def _require_rows(forward: _Operator, batch: str) -> None:
    """Refuses unless the batch can join the size `batch`, and be cut out of each result again."""
    sizes = [name.text for name, _ in forward.algo.dyn if name.text not in forward.numbers]
    if batch not in sizes:
        message = f"`batch` names a run-time size of the inputs, not {batch!r:.40}"
        raise Refusal("usage", message, notes=suggestion(str(batch), sizes))
    for param in forward.algo.params:
        if param.mode != "in" and not forward.batches.is_merged(param):
            message = f"`{param.name.text}` does not start with `{batch}`, so would mix a batch"
            raise Refusal("usage", message, param.name.span)


class _Operator:
    """A kernel as an operator: its schema, its implementation and its fake implementation."""

    def __init__(
        self, source: Program | Kernel, constants: Mapping[str, Any], math: str, batch: str | None
    ) -> None:
        if not isinstance(source, Program | Kernel):
            message = f"an operator is made of a Program or a Kernel, not {type(source).__name__}"
            raise Refusal("usage", message)
        self._program, self._math = Program(source._template, source._tiles), math
        self.algo = algo = source._template.algo
        own = source._constants if isinstance(source, Kernel) else {}
        self.constants: dict[str, Any] = {**source._template.constants(constants), **own}
        self._used_constants = self.constants  # once shared with another kernel, only its own
        self.inputs = [param for param in algo.params if param.mode != "out"]
        self.outputs = [param for param in algo.params if param.mode == "out"]
        self.numbers = self._numbers()
        self.batches = Batches(algo.params, batch)

    def share_constants(self) -> None:
        """Passes over the constants that it has no use for, which are meant for another kernel."""
        names = constant_names(self.algo)
        self._used_constants = {n: value for n, value in self.constants.items() if n in names}

    def _numbers(self) -> dict[str, str]:
        """The arguments after the tensors, with their types in a schema."""
        algo = self.algo
        dims = [dim for param in self.inputs for dim in param.type.dims]
        shown = {dim.text for dim in dims if isinstance(dim, ast.Name)}
        sizes = {name for p in algo.params for dim in p.type.dims for name in names_in(dim)}
        types = {param.type.element.text for param in algo.params}
        settled = {*self.constants, *types, *(name for dim in dims for name in names_in(dim))}
        settled.update(name for schedule in algo.schedules for name in schedule.tiles)
        settled.update(default.name.text for default in algo.defaults)
        floats = {name for name, dtype in algo.dyn_types.items() if dtype.is_float}
        return {
            **{
                name.text: "SymInt" if name.text in sizes else "float"
                for name in algo.constants
                if name.text not in settled
            },
            **{
                name.text: "float" if name.text in floats else "SymInt"
                for name, _ in algo.dyn
                if name.text not in shown
            },
        }

    def register(self, name: str) -> Any:
        try:
            import torch
        except ImportError:
            raise Refusal("usage", "`torch_op` needs PyTorch, which is not installed") from None
        arguments = [
            f"Tensor(a{at}!) {param.name.text}"
            if param.mode == "inout"
            else f"Tensor {param.name.text}"
            for at, param in enumerate(self.inputs)
        ]
        arguments += [f"{kind} {number}" for number, kind in self.numbers.items()]
        results = ", ".join(["Tensor"] * len(self.outputs))
        operator = torch.library.custom_op(
            name,
            self._run,
            mutates_args=[param.name.text for param in self.inputs if param.mode == "inout"],
            schema=f"({', '.join(arguments)}) -> "
            + (results if len(self.outputs) == 1 else f"({results})"),
        )
        operator.register_fake(self._results_without_values)
        guard(operator, name, self.inputs)
        return operator

    def split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        count = len(self.inputs)
        if len(arguments) != count + len(self.numbers):
            raise wrong_count(self.algo, len(arguments) - len(self.numbers))
        return arguments[:count], dict(zip(self.numbers, arguments[count:], strict=True))

    def _run(self, *arguments: Any) -> Any:
        tensors, numbers = self.split(arguments)
        if not (batch := self.batches.shape(tensors)):
            return _packed(self._launch(tensors, numbers))
        if 0 in batch:
            return _packed([y.zero_() for y in self._empty_results(tensors, numbers)])
        return _packed(self.batches.run(lambda each: self._launch(each, numbers), tensors, batch))

    def _launch(self, tensors: Sequence[Any], numbers: dict[str, Any]) -> list[Any]:
        import torch

        for name, dtype in self.algo.dyn_types.items():
            if dtype is U64:  # an operator's integers are signed
                numbers[name] %= 2**64
        with torch.no_grad():
            results = self._program._call(tensors, None, self._used_constants | numbers, self._math)
        written = [param for param in self.algo.params if param.mode != "in"]
        pairs = zip(written, [results] if len(written) == 1 else results, strict=True)
        made = [result for param, result in pairs if param.mode == "out"]
        # With no tensor to tell the framework by, they are NumPy's.
        return made if tensors else list(map(torch.from_dlpack, made))

    def _results_without_values(self, *arguments: Any) -> Any:
        """The operator's fake implementation, which gives results of the right shapes and dtypes.

        Run-time sizes stay symbolic. An extent that holds a constant is fixed.
        """
        return _packed(self._empty_results(*self.split(arguments)))

    def _empty_results(self, tensors: Sequence[Any], numbers: Mapping[str, Any]) -> list[Any]:
        import torch

        batches = self.batches.result_batches(self.batches.shape(tensors))
        dyn, sizes, types = self._program._template.dyn_names, dict(numbers), []
        settled = {*dyn, *self.constants}
        shapes = self.batches.own_shapes(tensors)
        for param, x, own in zip(self.inputs, tensors, shapes, strict=True):
            shape: list[int | None] = [None] * len(own)
            for axis, (dim, extent) in enumerate(zip(param.type.dims, own, strict=False)):
                if isinstance(dim, ast.Name) and dim.text in dyn:
                    sizes.setdefault(dim.text, extent)
                elif not names_in(dim) <= settled:
                    shape[axis] = int(extent)
            types.append((dlpack.element_type(x.dtype), shape))
        given = self._used_constants | {n: float(v) for n, v in numbers.items() if n not in dyn}
        # A constant in `n * rows` can be found only from the number of rows.
        for names in (names_in(dim) for param in self.inputs for dim in param.type.dims):
            if not names <= settled:
                given |= {name: int(sizes[name]) for name in names.intersection(dyn)}
        constants = self._program._template.infer_constants(types, given)
        function = self._program._kernel(constants)._entry(TARGETS["cpu"])
        values = {var: sizes[var.name] for var in function.dyn if isinstance(var, Var)}
        results = (tensor for tensor in function.tensors if not tensor.is_given)
        return [
            torch.empty(
                [*batch, *(dim.evaluate(values) for dim in tensor.shape)],
                dtype=getattr(torch, dlpack.long_name(tensor.dtype)),
                device=tensors[0].device if tensors else "cpu",
            )
            for tensor, batch in zip(results, batches, strict=True)
        ]


def _packed(results: list[Any]) -> Any:
    """Results as an operator returns them: None, one tensor, or a tuple."""
    return one_or_tuple(results) if results else None


class _Gradient:
    """Matches a backward kernel's tensors and numbers to the forward one's, by name."""

    def __init__(self, forward: _Operator, backward: _Operator) -> None:
        self._forward, self._backward = forward, backward
        forward.share_constants()
        backward.share_constants()
        for param in (*forward.inputs, *backward.inputs):
            if param.mode == "inout":
                message = f"`{param.name.text}` is `inout`, and a gradient cannot pass through it"
                raise Refusal("usage", message, param.name.span)
        self._params = [*forward.inputs, *forward.outputs]
        names = [param.name.text for param in self._params]
        # Positions among the forward kernel's tensors, and then its results' gradients.
        readable = _gradient_names(forward.outputs, len(names))
        readable |= {name: at for at, name in enumerate(names)}
        self._reads = [_position(param.name, readable) for param in backward.inputs]
        writable = _gradient_names(forward.inputs, 0)
        self._writes = [_position(param.name, writable) for param in backward.outputs]
        dims = (dim for param in self._params for dim in param.type.dims)
        known = {*forward.numbers, *(dim.text for dim in dims if isinstance(dim, ast.Name))}
        if missing := backward.numbers.keys() - known:
            name = min(missing)
            message = f"the backward kernel needs `{name}`, which the forward one does not give"
            raise Refusal("unbound", message, backward.algo.name.span)

    def register(self, forward: Any, name: str) -> None:
        self._operator = self._backward.register(name)
        forward.register_autograd(self._run, setup_context=self._save)

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        given, numbers = self._forward.split(inputs)
        tensors = [*given, *(output if isinstance(output, tuple) else [output])]
        for param, x in zip(self._params, tensors, strict=True):
            for dim, extent in zip(reversed(param.type.dims), reversed(x.shape), strict=False):
                if isinstance(dim, ast.Name):
                    numbers.setdefault(dim.text, extent)
        ctx.numbers = [numbers[name] for name in self._backward.numbers]
        ctx.result_types = [(y.shape, y.dtype, y.device) for y in tensors[len(given) :]]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(x if at in self._reads else None for at, x in enumerate(tensors)))

    def _gradients(self, ctx: Any, given: Sequence[Any]) -> Iterator[Any]:
        """Each result's gradient: zeros if the loss does not use it and the kernel reads it."""
        import torch

        results = zip(self._forward.outputs, given, ctx.result_types, strict=True)
        for at, (param, gradient, (shape, dtype, device)) in enumerate(results, len(self._params)):
            if at not in self._reads and gradient is not None:
                name = param.name.text
                message = f"`{name}` has a gradient, but the backward kernel reads no `d{name}`"
                raise Refusal("derivative", message, notes=["help: detach that result"])
            if at in self._reads and gradient is None:
                gradient = torch.zeros(shape, dtype=dtype, device=device)
            yield gradient

    def _run(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        tensors = [*ctx.saved_tensors, *self._gradients(ctx, gradients)]
        results = self._operator(*(tensors[at] for at in self._reads), *ctx.numbers)
        several = results if isinstance(results, tuple) else [results]
        found = dict(zip(self._writes, several, strict=True))
        for at, param in enumerate(self._forward.inputs):
            if ctx.needs_input_grad[at] and at not in found:
                message = f"the backward kernel gives no gradient for `{param.name.text}`"
                raise Refusal("usage", message, notes=["help: detach that tensor"])
        # Autograd sums a shared tensor's gradient over the batch.
        return tuple(found.get(at) for at in range(len(ctx.needs_input_grad)))


def _gradient_names(params: Sequence[ast.Param], first: int) -> dict[str, int]:
    pairs = enumerate(params, first)
    return {prefix + param.name.text: at for at, param in pairs for prefix in ("d", "grad_")}


def _position(name: ast.Name, known: Mapping[str, int]) -> int:
    if name.text not in known:
        message = f"the backward kernel's `{name.text}` is none of {', '.join(known)}"
        raise Refusal("usage", message, name.span, notes=suggestion(name.text, known))
    return known[name.text]
