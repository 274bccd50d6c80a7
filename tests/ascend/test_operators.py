"""Every operator against PyTorch, through its C functions.

With `--long`, each runs all its cases on the CPU and its first on one emulator. Without, a seeded
sample runs one case each.
"""

import random

import pytest
import torch
from support.backends import EMULATORS, WITHOUT_F64, compile_without_optimising

from ascend import cases, client  # noqa: F401 - it registers the cases
from ascend.oracles import Draw, assert_close, cases_of
from cancho_gpu.ascend import operators  # noqa: F401 - it fills the table
from cancho_gpu.ascend.table import OPERATORS

SAMPLED = 24


def _root(entry):
    return _root(entry.derivation.base) if entry.derivation else entry


def _runs():
    sample = set(sorted(OPERATORS, key=lambda name: random.Random(name).random())[:SAMPLED])
    for name, entry in OPERATORS.items():
        emulator = random.Random(_root(entry).name).choice(EMULATORS)
        is_emulated = random.Random(f"{name} emulated").random() < 0.25
        for device in ("cpu", emulator):
            is_sampled = name in sample and is_emulated == (device != "cpu")
            yield pytest.param(name, device, marks=[] if is_sampled else [pytest.mark.long])


def _placed(x, dtype, is_strided):
    """x as the device gets it: floats in `dtype`, and perhaps among other elements."""
    x = x.detach().to(dtype if x.dtype == torch.float64 else x.dtype)
    if not is_strided or not x.ndim:
        return x.clone(memory_format=torch.contiguous_format)
    room = torch.ones(*x.shape[:-1], x.shape[-1] + 3).to(x.dtype)
    return room[..., 1:-2].copy_(x)


def _unwritten(x):
    return torch.full(x.shape, 77 if x.dtype != torch.bool else 1).to(x.dtype)


def _members(value):
    return value if isinstance(value, list) else [value]


def hold(entry, case, seed, on):
    choice = random.Random(seed)
    dtypes = [each for each in case.dtypes if each != torch.float64 or on not in WITHOUT_F64]
    dtype = dtypes[0] if choice.random() < 0.7 else choice.choice(dtypes)
    is_strided = choice.random() < 0.1
    values = case.draw(Draw(seed, dtype))
    expected = case.expect(values)
    given = {}
    for name, kind, _ in entry.parameters:
        value = (
            client.each_tensor(_unwritten, expected[name])
            if kind.is_written and not kind.is_read
            else values[name]
        )
        given[name] = client.each_tensor(lambda x: _placed(x, dtype, is_strided), value)

    found = client.run(entry.name, given)

    if case.judge:
        case.judge(found, expected, values)
    for name, kind, _ in entry.parameters:
        if found[name] is None or not (kind.is_read or kind.is_written):
            continue
        wanted = _members(expected[name] if kind.is_written else given[name])
        for before, after, right in zip(
            _members(given[name]), _members(found[name]), wanted, strict=True
        ):
            if not (case.judge and kind.is_written):
                assert_close(after, right.detach())
            before.copy_(after)  # so all that may still differ is what lies around the tensor
            assert before.untyped_storage().tolist() == after.untyped_storage().tolist()


@pytest.mark.parametrize(("name", "on"), list(_runs()))
def test_an_operator_agrees_with_pytorch(name, on, request, monkeypatch):
    entry = OPERATORS[name]
    compile_without_optimising(on, request.config, monkeypatch)
    every = cases_of(entry)
    with client.session(on, monkeypatch):
        for number, case in enumerate(
            every if on == "cpu" and request.config.getoption("--long") else every[:1]
        ):
            hold(entry, case, f"{case.seed} {number}", on)


def test_every_operator_has_a_case():
    assert [name for name, entry in OPERATORS.items() if not cases_of(entry)] == []
