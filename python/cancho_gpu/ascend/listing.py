"""Writes the C header and the docs' list from the table."""

from __future__ import annotations

import itertools
import sys

from cancho_gpu.ascend import operators  # noqa: F401 - it fills the table
from cancho_gpu.ascend.table import OPERATORS, AclOperator, OperatorParameter

_HEADER = """\
/* The operators. `scripts/ascend` writes this file from their table, and docs/ascend-operators.md
 * has their meanings. */
#ifndef CANCHO_ACLNN_OPS_H
#define CANCHO_ACLNN_OPS_H

#include "aclnnop/aclnn_operator.h"

/* clang-format off */
{}
/* clang-format on */

#endif
"""

_PAGE = """\
# AscendCL operators

The {count:,} operators of [libascendcl](ascend.md), each without its `aclnn`. `scripts/ascend`
writes this page from their table.

Parameters are in the C order, and `aclnnop/aclnn_ops.h` has their types. One in bold is written,
and one with `?` may be null. A name in `torch` stands for PyTorch's meaning. "As `X`" has the
meaning of `X`, with the parameters that are listed.
"""


def _c_name(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.capitalize() for word in rest)


def _c_parameter(parameter: OperatorParameter) -> str:
    c_type, name = parameter.kind.c_type, _c_name(parameter.name)
    return f"{c_type} {name}" + (f", uint64_t {name}Count" if c_type.endswith("const*") else "")


def c_parameters(entry: AclOperator) -> str:
    return ", ".join(map(_c_parameter, entry.parameters))


def header() -> str:
    lines = (
        f"ACLNN_OPERATOR({name}, {c_parameters(OPERATORS[name])})" for name in sorted(OPERATORS)
    )
    return _HEADER.format("\n".join(lines))


def _shown(parameter: OperatorParameter) -> str:
    name = parameter.name + "?" * parameter.is_optional
    return f"**{name}**" if parameter.kind.is_written else name


def _row(entry: AclOperator) -> tuple[str, str]:
    return ", ".join(map(_shown, entry.parameters)), entry.meaning.replace("|", "\\|")


def page() -> str:
    lines = [_PAGE.format(count=len(OPERATORS))]
    entries = sorted(OPERATORS.values(), key=lambda entry: entry.family)
    for family, members in itertools.groupby(entries, lambda entry: entry.family):
        title, _, notes = (sys.modules[family].__doc__ or "").partition("\n\n")
        lines += [f"## {title.removesuffix('.')}\n", *([notes.strip() + "\n"] if notes else [])]
        lines += ["| Operator | Parameters | Meaning |", "|---|---|---|"]
        for (parameters, meaning), alike in itertools.groupby(members, _row):
            names = ", ".join(f"`{entry.name}`" for entry in alike)
            lines.append(f"| {names} | {parameters} | {meaning} |")
        lines.append("")
    return "\n".join(lines)
