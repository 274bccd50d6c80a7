"""Our own elementary functions, which give the same bits wherever their arithmetic does."""

from __future__ import annotations

import functools

from cancho_gpu.ir.types import F32, F64, DType
from cancho_gpu.lower import double_math, exponentials
from cancho_gpu.lower.helpers import Function
from cancho_gpu.lower.simd import ISAS
from cancho_gpu.lower.simd.vector_math import vector_library
from cancho_gpu.lower.simt.scalar_math import SCALAR_FUNCTIONS

_PORTABLE = vector_library(ISAS["portable"]).functions

_OF_BOTH: dict[str, Function] = {
    **exponentials.FUNCTIONS,
    "log": exponentials.log,
    "round": _PORTABLE["round"],
    "floor": _PORTABLE["floor"],
}
_FUNCTIONS: dict[DType, dict[str, Function]] = {
    F32: {**_OF_BOTH, **SCALAR_FUNCTIONS, "exp": _PORTABLE["exp"], "tanh": _PORTABLE["tanh"]},
    F64: {
        **_OF_BOTH,
        "exp": double_math.exp,
        "tanh": double_math.tanh,
        "erf": double_math.erf,
        "sin": functools.partial(double_math.sin_or_cos, kind="sin"),
        "cos": functools.partial(double_math.sin_or_cos, kind="cos"),
    },
}


def own_function(name: str, dtype: DType) -> Function | None:
    """What stands for the primitive `name`, if that is a function of a machine's library."""
    return _FUNCTIONS.get(dtype, {}).get(name)
