"""An ES module's types, for TypeScript and editors."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from cancho_gpu.ir.index import Var
from cancho_gpu.ir.tile import TensorParam
from cancho_gpu.runtime.plans import PlanSpec

_COMMON = Path(__file__).with_name("js") / "common.d.mts"


def declarations(plans: Mapping[str, PlanSpec]) -> str:
    lines = [line for name, spec in plans.items() for line in _plan(name, spec)]
    members = "".join(f"  {line}\n" for line in lines)
    return f"{_COMMON.read_text('utf-8')}\nexport interface Plans {{\n{members}}}\n"


def _plan(name: str, spec: PlanSpec) -> list[str]:
    given = [tensor for tensor in spec.tensors if tensor.is_given]
    shown = {dim.atom for tensor in spec.tensors for dim in tensor.shape}
    values, needs_values = [], False
    for value in (value for value in spec.parameters if value.name not in spec.fixed):
        is_wide = not isinstance(value, Var) and value.dtype.is_integer and value.dtype.size == 8
        kind = "number | bigint" if is_wide else "number"
        values.append(f"    {json.dumps(value.name)}{'?' * (value in shown)}: {kind};")
        needs_values |= value not in shown
    return [
        f"{json.dumps(name)}: (",
        f"  tensors{'?' * (not given and not needs_values)}: {{",
        *(f"    {_tensor(t, 'Argument', is_optional=not t.is_given)}" for t in spec.tensors),
        "  },",
        f"  values{'?' * (not needs_values)}: {{",
        *(values or ["    [name: string]: never;"]),
        "  },",
        ") => Promise<{",
        *(f"  {_tensor(t, 'Tensor', is_optional=False)}" for t in spec.tensors if t.is_written),
        "}>;",
    ]


def _tensor(tensor: TensorParam, kind: str, *, is_optional: bool) -> str:
    comment = json.dumps(f"{tensor.mode} {tensor.type}")[1:-1].replace("/", " / ")
    member = f"{json.dumps(tensor.name)}{'?' * is_optional}"
    return f'/** {comment} */ {member}: {kind}<Arrays["{tensor.dtype}"]>;'
