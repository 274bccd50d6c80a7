"""The failures that the C API tells apart."""

from __future__ import annotations

from enum import IntEnum

from cancho_gpu.diagnostics import Refusal


class Cause(IntEnum):
    """A kind of failure, numbered as in `csrc/ascend/status.h`."""

    NULL = 0
    INVALID = 1
    UNSUPPORTED_TYPE = 2
    NO_SUCH_OPERATOR = 3
    NO_SUCH_DEVICE = 4
    MEMORY = 8
    RUNTIME = 9


class CallError(Exception):
    """A failure whose cause is known."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def require(condition: object, message: str) -> None:
    """Refuses a call's arguments unless `condition` holds."""
    if not condition:
        raise CallError(Cause.INVALID, message)


def message_of(error: BaseException) -> str:
    if isinstance(error, Refusal):
        return "; ".join([error.message, *error._notes])
    return str(error) if isinstance(error, CallError) else f"{type(error).__name__}: {error}"


def cause_of(error: BaseException) -> Cause:
    if isinstance(error, CallError):
        return error.cause
    is_memory = isinstance(error, Refusal) and error.rule == "memory"
    return Cause.MEMORY if is_memory or isinstance(error, MemoryError) else Cause.RUNTIME
