"""Defines the entries that are one function of one or two tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from cancho_gpu.arrays.array import Array
from cancho_gpu.ascend.kinds import Out, Tensor
from cancho_gpu.ascend.table import AclOperator, elementwise, entry_for


class Shorthands(NamedTuple):
    """The definers of elementwise operators for the module `family`. By default an operator means
    PyTorch's of its name, and takes integers as f32."""

    family: str

    def _define(
        self, name: str, body: Callable[..., Array], meaning: str, floats: bool
    ) -> AclOperator:
        body.__doc__, body.__module__ = meaning or f"`torch.{name.lower()}`", self.family
        return entry_for(elementwise(name, floats=floats)(body))

    def unary(
        self, name: str, function: Callable[[Array], Array], meaning: str = "", floats: bool = True
    ) -> AclOperator:
        def body(x: Tensor, out: Out) -> Array:
            return function(x)

        return self._define(name, body, meaning, floats)

    def binary(
        self,
        name: str,
        function: Callable[[Array, Array], Array],
        meaning: str = "",
        floats: bool = True,
    ) -> AclOperator:
        def body(x: Tensor, other: Tensor, out: Out) -> Array:
            return function(x, other)

        return self._define(name, body, meaning, floats)
