"""One of two ranks, which holds every collective to NumPy. `test_collectives.py` starts them.

Each rank draws the data of both, so it knows what it must receive.
"""

import ctypes
import functools
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ascend import client
from ascend.client import TO_DEVICE, TO_HOST, AclError, made, ok

# In the order of `HcclDataType`.
TYPES = [*map(np.dtype, "i1 i2 i4 f2 f4 i8 u8 u1 u2 u4 f8".split()), np.dtype(ml_dtypes.bfloat16)]
REDUCTIONS = [np.add, np.multiply, np.maximum, np.minimum]
FLOAT, COUNT = TYPES.index(np.float32), 37
PARA, PTR, NOT_SUPPORT, UNAVAIL = 1, 2, 5, 7


def uploaded(array):
    address = made(client.library().aclrtMalloc, array.nbytes, 0)
    ok(
        client.library().aclrtMemcpy(
            address, array.nbytes, array.ctypes.data, array.nbytes, TO_DEVICE
        )
    )
    return address


def assert_holds(address, expected):
    found = np.empty_like(expected)
    ok(
        client.library().aclrtMemcpy(
            found.ctypes.data, found.nbytes, address, found.nbytes, TO_HOST
        )
    )
    assert found.tobytes() == expected.tobytes(), (found, expected)


def drawn(dtype):
    """Two shares for each of two ranks. Floats span most of f16's range, with its subnormals."""
    random = np.random.default_rng(0)
    if dtype.kind in "iu":
        return random.integers(0 if dtype.kind == "u" else -11, 12, (2, 2, COUNT)).astype(dtype)
    return (
        random.normal(size=(2, 2, COUNT)) * 2.0 ** random.integers(-22, 12, (2, 2, COUNT))
    ).astype(dtype)


def check_collectives(rank, comm, unreduced=()):
    hccl = client.library()
    for code, dtype in enumerate(TYPES):
        data = drawn(dtype)
        own, room = functools.partial(uploaded, data[rank]), uploaded(np.zeros_like(data[0]))
        for op, reduction in enumerate(REDUCTIONS):
            if dtype in unreduced:
                assert hccl.HcclAllReduce(own(), room, COUNT, code, op, comm, None) == NOT_SUPPORT
                continue
            with np.errstate(over="ignore"):
                reduced = reduction(*data)
            ok(hccl.HcclAllReduce(both := own(), both, 2 * COUNT, code, op, comm, None))
            assert_holds(both, reduced)
            for send, receive in ((own(), room), [own()] * 2):
                ok(hccl.HcclReduceScatter(send, receive, COUNT, code, op, comm, None))
                assert_holds(receive, reduced[rank])
        for send, receive in ((own(), room), [own()] * 2):
            ok(hccl.HcclAllGather(send, receive, COUNT, code, comm, None))
            assert_holds(receive, data[:, 0].copy())
        for send, receive in ((own(), room), [own()] * 2):
            ok(hccl.HcclAlltoAll(send, COUNT, code, receive, COUNT, code, comm, None))
            assert_holds(receive, data[:, rank].copy())
        for root in (0, 1):
            ok(hccl.HcclBroadcast(shared := own(), 2 * COUNT, code, root, comm, None))
            assert_holds(shared, data[root])
            message = hccl.HcclSend if rank == root else hccl.HcclRecv
            ok(message(passed := own(), 2 * COUNT, code, 1 - rank, comm, None))
            assert_holds(passed, data[root])


def check_refusals(rank, comm):
    hccl, x = client.library(), uploaded(np.zeros(4, np.float32))
    for status, words, function, *arguments in [
        (PTR, "`send` is null", hccl.HcclAllReduce, None, x, 4, FLOAT, 0, comm),
        (PTR, "communicator is null", hccl.HcclAllReduce, x, x, 4, FLOAT, 0, None),
        (PARA, "`receive` needs 32 bytes", hccl.HcclAllGather, x, x, 4, FLOAT, comm),
        (PARA, "too large", hccl.HcclAllGather, x, x, 2**63, FLOAT, comm),
        (PARA, "reduction is unknown", hccl.HcclAllReduce, x, x, 4, FLOAT, 9, comm),
        (NOT_SUPPORT, "data type is unknown", hccl.HcclAllReduce, x, x, 4, 99, 0, comm),
        (PARA, "`root` is 2", hccl.HcclBroadcast, x, 4, FLOAT, 2, comm),
        (PARA, "its own peer", hccl.HcclSend, x, 4, FLOAT, rank, comm),
        (PARA, "must be the same", hccl.HcclAlltoAll, x, 1, FLOAT, x, 2, FLOAT, comm),
    ]:
        with pytest.raises(AclError, match=words) as raised:
            ok(function(*arguments, None))
        assert raised.value.status == status


def check_fused(rank, comm, count):
    """The first `count` of the operators that communicate."""
    import torch

    random = np.random.default_rng(1)
    x, weight = random.normal(size=(2, 4, 6)), random.normal(size=(2, 6, 5))
    vector, residual = random.normal(size=5), random.normal(size=(4, 5))
    products, share = x @ weight, slice(2 * rank, 2 * rank + 2)
    total, dealt = products.sum(0), np.concatenate(x[:, share])

    def normed(y):
        return y / np.sqrt((y**2).mean(-1, keepdims=True) + 0.5) * vector

    given = {"x": x[rank], "weight": weight[rank], "residual": residual}
    given |= dict.fromkeys(["bias", "scale", "offset", "gamma"], vector)
    for name, expected in [
        ("MatmulAllReduce", total + vector),
        ("MatmulReduceScatter", total[share] + vector),
        ("MatmulAllGather", np.concatenate(products) + vector),
        ("MatmulAlltoAll", np.concatenate(products[:, share]) + vector),
        ("AllGatherMatmul", np.concatenate(x) @ weight[rank] + vector),
        ("AlltoAllMatmul", dealt @ weight[rank] + vector),
        ("QuantMatmulAllReduce", total * vector),
        ("QuantReduceScatter", total[share] * vector),
        ("QuantMatmulAlltoAll", np.concatenate(products[:, share]) * vector),
        ("AlltoAllQuantMatmul", dealt @ weight[rank] * vector),
        ("WeightQuantMatmulAllReduce", (x @ ((weight - vector) * vector)).sum(0)),
        ("MatmulAllReduceAddRmsNorm", normed(total + residual)),
        ("QuantMatmulAllReduceAddRmsNorm", normed(total * vector + residual)),
        ("MoeDistributeDispatch", dealt),
        ("QuantAllReduce", x.sum(0)),
        ("GroupedMatMulAllReduce", total),
        ("GroupedMatMulAlltoAllv", np.concatenate(products[:, share])),
        ("AlltoAllvGroupedMatMul", dealt @ weight[rank]),
    ][:count]:
        values = {key: torch.tensor(value).float() for key, value in given.items()}
        values |= {"comm": comm, "eps": 0.5, "out": torch.zeros(expected.shape), "total": None}
        if "Grouped" in name:
            values |= {"weight": values["weight"].repeat(2, 1, 1), "sizes": [1, 3], "ends": [1, 4]}
        np.testing.assert_allclose(
            client.run(name, values)["out"], expected, 1e-5, 1e-5, err_msg=name
        )
    if count > 1:
        codes = torch.tensor([[100, -100, 3], [90, -90, -5]], dtype=torch.int8)
        values = {"x": codes[rank].clone(), "comm": comm, "out": codes[0] * 0}
        assert client.run("QuantAllReduce", values)["out"].tolist() == [127, -128, -2]


def joined(rank, file):
    """A communicator of two, whose root info goes from rank 0 to rank 1 through a file."""
    hccl, info = client.library(), ctypes.create_string_buffer(4108)
    if rank == 0:
        ok(hccl.HcclGetRootInfo(info))
        file.with_suffix(".draft").write_bytes(info.raw)
        file.with_suffix(".draft").rename(file)
    while not file.exists():
        time.sleep(0.01)
    ok(
        hccl.HcclCommInitRootInfo(
            2, file.read_bytes(), rank, ctypes.byref(comm := ctypes.c_void_p())
        )
    )
    return comm.value


def over_mpi(rank, folder, fused_count):
    hccl = client.library()
    ok(hccl.aclInit(None))
    comm = joined(rank, folder / "root")
    check_collectives(rank, comm)
    check_refusals(rank, comm)
    check_fused(rank, comm, fused_count)
    ok(hccl.HcclCommDestroy(comm))
    assert hccl.HcclCommDestroy(comm) == PARA

    table, listed, number = bytes(folder / "ranks.json"), ctypes.c_void_p(), ctypes.c_uint32()
    assert hccl.HcclCommInitClusterInfo(table, 0, ctypes.byref(listed)) == PARA  # both claim 0
    ok(hccl.HcclCommInitClusterInfo(table, 1 - rank, ctypes.byref(listed)))
    for query, expected in ((hccl.HcclGetRankId, 1 - rank), (hccl.HcclGetRankSize, 2)):
        ok(query(listed, ctypes.byref(number)))
        assert number.value == expected
    check_collectives(1 - rank, listed)
    print(f"rank {rank} agrees")


if __name__ == "__main__":
    over_mpi(int(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
