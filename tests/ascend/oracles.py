"""Cases that hold operators to PyTorch, and how those of derived operators follow from them.

`case(name, oracle, **arguments)` is for an entry of the table. The oracle takes any of its
parameters by name, or if it is one of PyTorch's builtins its inputs in order, with floats in f64. It
gives a tensor, or a list, for each parameter that is written; their shapes and types make the
outputs. An argument is a value or a function of a `Draw`. For a tensor, a tuple is the shape of normal
floats, and for an output a shape that the oracle wants to know. Those left out get a default by kind.
"""

import inspect
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ascend.client import each_tensor
from cancho_gpu.ascend.kinds import ParameterRole

SHAPE = (3, 5, 6)


class Draw:
    """Seeded random arguments. Floats are f64, with values that `dtype` holds exactly."""

    def __init__(self, seed, dtype=torch.float32):
        self.random, self.dtype = random.Random(seed), dtype
        self.generator = torch.Generator().manual_seed(self.random.getrandbits(32))

    def rounded(self, x):
        return x.to(self.dtype).double() if x.dtype == torch.float64 else x

    def normal(self, *shape):
        return self.rounded(torch.randn(shape, generator=self.generator, dtype=torch.float64))

    def uniform(self, low, high, *shape):
        unit = torch.rand(shape, generator=self.generator, dtype=torch.float64)
        return self.rounded(low + (high - low) * unit)

    def integers(self, low, high, *shape, dtype=torch.int64):
        return torch.randint(low, high, shape, generator=self.generator, dtype=dtype)

    def permutation(self, count):
        return torch.randperm(count, generator=self.generator)


def uniform(low, high, shape=SHAPE):
    return lambda draw: draw.uniform(low, high, *shape)


def integers(low, high, shape=SHAPE, dtype=torch.int64):
    """Integers from `low` to below `high`."""
    return lambda draw: draw.integers(low, high, *shape, dtype=dtype)


def booleans(shape=SHAPE):
    return integers(0, 2, shape, torch.bool)


def assert_close(found, expected, dtype=None):
    """Floats agree to the rounding of their type, or for f32 to 2e-5 of the largest; others exactly."""
    if not found.is_floating_point():
        return torch.testing.assert_close(found, expected.to(found.dtype), rtol=0, atol=0)
    expected = expected.double()
    largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    rounding = torch.finfo(found.dtype)
    atol = 2e-5 * largest + rounding.smallest_normal * rounding.eps
    return torch.testing.assert_close(
        found.double(), expected, rtol=rounding.eps, atol=atol, equal_nan=True
    )


@dataclass(frozen=True)
class Case:
    """How to draw an operator's arguments, and what it must then write. Both go by name."""

    draw: Callable
    expect: Callable
    judge: Callable | None = None  # of (found, expected, values), where elements need not agree
    dtypes: tuple = (torch.float32, torch.float16, torch.bfloat16)
    seed: str = ""  # the base's name, so that its variants share its kernels


_WRITTEN = defaultdict(list)


def case(name, oracle, /, *, judge=None, dtypes=Case.dtypes, **arguments):
    _WRITTEN[name].append((oracle, judge, dtypes, arguments))


def _default(parameter, draw):
    name, kind, _ = parameter
    if kind.is_read:
        return [SHAPE, SHAPE] if kind.is_list else SHAPE
    if kind.is_written or kind.c_type in ("aclDataType", "HcclComm"):
        return None
    if kind.c_type == "bool":
        return draw.random.random() < 0.5
    if name == "dim":
        dim = draw.random.randrange(-len(SHAPE), len(SHAPE))
        return [dim] if "Array" in kind.c_type else dim
    assert kind.c_type in ("const aclScalar*", "double", "float"), f"the case needs `{name}`"
    return draw.random.randrange(9, 60) / 32


def _drawn(parameter, given, draw):
    given = given(draw) if callable(given) else given
    if not parameter.kind.is_read:
        return given
    if isinstance(given, list):
        return [_drawn(parameter, each, draw) for each in given]
    return draw.normal(*given) if isinstance(given, tuple) else each_tensor(draw.rounded, given)


def _written_case(entry, oracle, judge, dtypes, arguments):
    assert arguments.keys() <= {each.name for each in entry.parameters}, (
        f"{entry.name} lacks a parameter"
    )

    def draw_all(draw):
        return {
            each.name: _drawn(
                each, arguments[each.name] if each.name in arguments else _default(each, draw), draw
            )
            for each in entry.parameters
        }

    def expect(values):
        values = {name: each_tensor(torch.clone, value) for name, value in values.items()}
        if inspect.isfunction(oracle) and not oracle.__module__.startswith("torch"):
            wanted = inspect.signature(oracle).parameters
            results = oracle(**{name: values[name] for name in wanted if name in values})
        else:
            results = oracle(
                *(
                    values[name]
                    for name, kind, _ in entry.parameters
                    if kind.role is not ParameterRole.OUTPUT
                )
            )
        return dict(zip(entry.written, results if entry.written[1:] else [results], strict=True))

    return Case(draw_all, expect, judge, dtypes, entry.name)


def _with_changed_kinds(entry, base):
    """The base's case, with numbers for tensors or tensors for numbers, as the entry takes them."""
    before = {name: kind for name, kind, _ in entry.derivation.base.parameters}
    now = {name: kind for name, kind, _ in entry.parameters if name in before}
    numbers = [
        name
        for name, kind in now.items()
        if before[name].is_read and not kind.is_read and not kind.is_written
    ]
    tensors = [
        name
        for name, kind in now.items()
        if kind.is_read and not before[name].is_read and not before[name].is_written
    ]

    def draw_all(draw):
        values = base.draw(draw) | entry.derivation.fixed
        values |= {name: values[name].flatten()[0].item() for name in numbers}
        return values | {name: _tensor_of(values[name]) for name in tensors}

    def expect(values):
        as_before = {name: _tensor_of(values[name]) for name in numbers}
        as_before |= {name: each_tensor(torch.Tensor.item, values[name]) for name in tensors}
        return base.expect(values | as_before)

    return replace(base, draw=draw_all, expect=expect)


def _tensor_of(number):
    if number is None:
        return None
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)


def _in_place(entry, base):
    target = next(name for name, kind, _ in entry.parameters if kind.role is ParameterRole.UPDATED)

    def expect(values):
        results = base.expect(values)
        return results | {
            target: results[entry.derivation.base.written[0]].to(values[target].dtype)
        }

    return replace(base, expect=expect)


def _foreach(entry, base):
    lists = [name for name, kind, _ in entry.parameters if kind.is_list]
    vectors = [name for name, kind, _ in entry.parameters if kind.is_read and not kind.is_list]

    def draw_all(draw):
        members = [base.draw(draw) for _ in range(3)]
        gathered = {name: [member[name] for member in members] for name in lists + vectors}
        firsts = {name: torch.stack([x.flatten()[0] for x in gathered[name]]) for name in vectors}
        return members[0] | gathered | firsts

    def expect(values):
        results = [
            base.expect(values | {name: values[name][at] for name in lists + vectors})
            for at in range(3)
        ]
        return {name: [each[name] for each in results] for name in entry.written}

    return replace(base, draw=draw_all, expect=expect)


def _backward(entry, base):
    forward = entry.derivation.base
    arriving = [
        name
        for name in forward.written
        if any(f"grad_{name}" == each.name for each in entry.parameters)
    ]

    def draw_all(draw):
        values = base.draw(draw)
        results = base.expect(values)
        return values | {f"grad_{name}": draw.normal(*results[name].shape) for name in arriving}

    def expect(values):
        names = [name.removeprefix("grad_") for name in entry.written]
        varied = {
            name: values[name].clone().requires_grad_()
            for name in names
            if values[name] is not None
        }
        results = base.expect(values | varied)
        loss = sum((results[name] * values[f"grad_{name}"]).sum() for name in arriving)
        found = dict(
            zip(
                varied,
                torch.autograd.grad(loss, list(varied.values()), materialize_grads=True),
                strict=True,
            )
        )
        return {f"grad_{name}": found.get(name) for name in names}

    return replace(base, draw=draw_all, expect=expect, judge=None)


def _applies(entry, base):
    """Whether a case of the base suits the derived operator: only floats have gradients, and a result
    that is written in place has its input's shape."""
    values = base.draw(Draw(0))
    first = next(
        (values[name] for name, kind, _ in entry.derivation.base.parameters if kind.is_read), None
    )
    if entry.derivation.how == "in_place":
        result = base.expect(values)[entry.derivation.base.written[0]]
        return result.shape == first.shape and (
            first.is_floating_point() or not result.is_floating_point()
        )
    return entry.derivation.how != "backward" or first.is_floating_point()


_DERIVED = {
    "variant": lambda _, base: base,
    "in_place": _in_place,
    "foreach": _foreach,
    "backward": _backward,
}


def cases_of(entry):
    """An operator's own cases, or else those that follow from its base's."""
    if entry.name in _WRITTEN or not entry.derivation:
        return [_written_case(entry, *written) for written in _WRITTEN.get(entry.name, ())]
    bases = [_with_changed_kinds(entry, base) for base in cases_of(entry.derivation.base)]
    return [_DERIVED[entry.derivation.how](entry, base) for base in bases if _applies(entry, base)]
