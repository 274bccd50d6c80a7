"""libascendcl through ctypes, with PyTorch's tensors at the host's end."""

import contextlib
import ctypes
import functools
import re
from ctypes import (
    byref,
    c_bool,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int8,
    c_int64,
    c_uint64,
    c_void_p,
)
from pathlib import Path

import torch

from cancho_gpu.ascend import _embedding
from cancho_gpu.ascend.table import OPERATORS

HOME = Path(_embedding.__file__).parent
TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
ND = 2
TYPES = {
    torch.float32: 0, torch.float16: 1, torch.int8: 2, torch.int32: 3, torch.uint8: 4, torch.int16: 6,
    torch.uint16: 7, torch.uint32: 8, torch.int64: 9, torch.uint64: 10, torch.float64: 11, torch.bool: 12,
    torch.bfloat16: 66, torch.float8_e5m2: 68, torch.float8_e4m3fn: 69, None: -1,
}  # fmt: skip
_PLAIN = {
    "int64_t": c_int64, "uint64_t": c_uint64, "size_t": c_uint64, "int8_t": c_int8, "bool": c_bool,
    "double": c_double, "float": c_float, "const char*": c_char_p, "void": None,
}  # fmt: skip
_POINTERS = ("aclrtStream", "aclrtEvent", "aclrtContext", "aclrtCallback", "aclmdlRI", "HcclComm")


def _ctype(spelled):
    if spelled in _PLAIN:
        return _PLAIN[spelled]
    return c_void_p if "*" in spelled or spelled in _POINTERS else c_int


def _declare(function, result, parameters):
    function.restype = _ctype(result)
    types = [re.sub(r" \w+$", "", each.strip().replace("[]", "")) for each in parameters.split(",")]
    function.argtypes = [] if parameters == "void" else list(map(_ctype, types))


@functools.cache
def library():
    """libhccl and so libascendcl, with each function's types as the installed headers declare."""
    loaded = ctypes.CDLL(str(next((HOME / "lib").glob("libhccl.*"))))
    text = " ".join(" ".join(path.read_text().split()) for path in (HOME / "include").glob("*/*.h"))
    for result, name, parameters in re.findall(r"ACL_API ([\w* ]+) (\w+)\(([^)#]*)\);", text):
        _declare(getattr(loaded, name), result, parameters)
    for name, parameters in re.findall(r"ACLNN_OPERATOR\(([A-Z]\w*), ([^)]*)\)", text):
        _declare(
            getattr(loaded, f"aclnn{name}GetWorkspaceSize"),
            "int",
            f"{parameters}, void* a, void* b",
        )
        _declare(getattr(loaded, f"aclnn{name}"), "int", "void* a, uint64_t b, void* c, void* d")
    return loaded


class AclError(Exception):
    def __init__(self, status):
        self.status, self.message = status, library().aclGetRecentErrMsg().decode()
        super().__init__(f"{status}: {self.message}")


def ok(status):
    if status:
        raise AclError(status)


def made(function, *arguments):
    """The handle that a function writes through its first parameter."""
    ok(function(byref(handle := c_void_p()), *arguments))
    return handle.value


def integers(values):
    return (c_int64 * len(values))(*values)


class DeviceTensor:
    """A copy of a tensor's whole storage on the device, and an `aclTensor` that views it alike."""

    def __init__(self, host):
        acl = library()
        self.storage = host.untyped_storage().clone()
        self.host = torch.empty(0, dtype=host.dtype).set_(
            self.storage, host.storage_offset(), host.shape, host.stride()
        )
        size = self.storage.nbytes()
        self.address = made(acl.aclrtMalloc, size, 0)
        ok(acl.aclrtMemcpy(self.address, size, self.storage.data_ptr(), size, TO_DEVICE))
        self.handle = self.view(host.shape, host.stride(), host.storage_offset())

    def view(self, shape, strides, offset=0):
        count = integers([self.storage.nbytes() // self.host.element_size()])
        handle = library().aclCreateTensor(
            integers(shape),
            len(shape),
            TYPES[self.host.dtype],
            integers(strides),
            offset,
            ND,
            count,
            1,
            self.address,
        )
        ok(not handle)
        return handle

    def read(self):
        size = self.storage.nbytes()
        ok(library().aclrtMemcpy(self.storage.data_ptr(), size, self.address, size, TO_HOST))
        return self.host

    def free(self):
        ok(library().aclDestroyTensor(self.handle))
        ok(library().aclrtFree(self.address))


def scalar(value):
    if isinstance(value, float):
        return library().aclCreateScalar(byref(c_double(value)), TYPES[torch.float64])
    return library().aclCreateScalar(byref(c_int64(value)), TYPES[torch.int64])


def _c_arguments(c_type, value):
    """The C arguments for one parameter. An `int` for a pointer is a handle already."""
    acl = library()
    if c_type == "aclDataType":
        return [TYPES[value]]
    if value is None:
        return [None]
    if "aclTensor" in c_type and isinstance(value, list):
        handles = (c_void_p * len(value))(*(x.handle for x in value))
        return (
            [acl.aclCreateTensorList(handles, len(value))]
            if "List" in c_type
            else [handles, len(value)]
        )
    if "aclScalar" in c_type:
        return [scalar(value)]
    if "aclIntArray" in c_type:
        return [acl.aclCreateIntArray(integers(value), len(value))]
    return [value.encode() if isinstance(value, str) else getattr(value, "handle", value)]


def prepare(name, *values):
    """An operator's first phase, which gives its executor."""
    pairs = zip(OPERATORS[name].parameters, values, strict=True)
    arguments = [
        each for parameter, value in pairs for each in _c_arguments(parameter.kind.c_type, value)
    ]
    first_phase = getattr(library(), f"aclnn{name}GetWorkspaceSize")
    ok(first_phase(*arguments, byref(c_uint64()), byref(executor := c_void_p())))
    return executor


def call(name, *values, stream=None):
    """Both phases of an operator, on `DeviceTensor`s."""
    ok(getattr(library(), f"aclnn{name}")(None, 0, prepare(name, *values), stream))


def each_tensor(function, value):
    if isinstance(value, list) and all(isinstance(x, torch.Tensor | DeviceTensor) for x in value):
        return list(map(function, value))
    return function(value) if isinstance(value, torch.Tensor | DeviceTensor) else value


def run(name, values):
    """Calls an operator on the host's values, by name, and gives all of them as they then are."""
    on_device = {
        each.name: each_tensor(DeviceTensor, values[each.name])
        for each in OPERATORS[name].parameters
    }
    try:
        call(name, *on_device.values())
        return {key: each_tensor(DeviceTensor.read, value) for key, value in on_device.items()}
    finally:
        for value in on_device.values():
            each_tensor(DeviceTensor.free, value)


@contextlib.contextmanager
def session(device, monkeypatch):
    """From `aclInit` to `aclFinalize`, on a device."""
    monkeypatch.setenv("CANCHO_GPU_DEVICE", device)
    ok(library().aclInit(None))
    try:
        yield library()
    finally:
        ok(library().aclFinalize())
