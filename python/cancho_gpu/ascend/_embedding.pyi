from collections.abc import Sequence

from cancho_gpu._native import Plan

class Recipe:
    """The steps of one signature of an operator, as `csrc/ascend/recipe.h` describes them."""

    def add_scratch(self, size: int, /) -> None: ...
    def set_number(self, slot: int, number: int, type: int, /) -> None: ...
    def copy(self, source: int, offset: int, target: int, /) -> None: ...
    def run(
        self,
        plan: Plan,
        parameters: Sequence[int],
        inputs: Sequence[int],
        outputs: Sequence[int],
        places: Sequence[int],
        /,
    ) -> None: ...
    def check(self, slot: int, messages: Sequence[str], /) -> None: ...
    def exchange(self, kind: int, send: int, receive: int, type: int, /) -> None: ...
