"""Two ranks as threads, on the stand-in driver's two GPUs, with NumPy behind a stand-in for NCCL.

It is a process of its own, since libascendcl keeps a device open for good.
"""

import ctypes
import os
import queue
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest
from gpu.conftest import StandIn

from ascend import client, ranks
from ascend.client import AclError, ok

HANDLER = ctypes.CFUNCTYPE(
    c_int, c_char_p, c_int, c_void_p, c_void_p, c_size_t, c_char_p, c_char_p, c_int, c_void_p
)


class Network:
    """The work of NCCL's calls. A call sees its stream's earlier work, and needs its GPU current."""

    def __init__(self, driver, nccl):
        self._driver, self._nccl = driver, nccl
        self._mail = {(to, source): queue.Queue() for to in (0, 1) for source in (0, 1)}
        self._batch = threading.local()
        self.is_failing = False
        self._handler = HANDLER(self._handle)
        nccl.stand_in_handle_with(self._handler)

    def _handle(self, call, *arguments):
        try:
            if not self.is_failing:
                self._run(call.decode(), *arguments)
            return self.is_failing
        except Exception:
            traceback.print_exc()
            return 1

    def _run(self, call, rank, send, receive, count, dtype, op, peer, stream):
        dtype, waiting = np.dtype(dtype.decode()), vars(self._batch).setdefault("receives", [])

        def at(address, shares=1):
            return np.frombuffer(
                (ctypes.c_char * (shares * count * dtype.itemsize)).from_address(address), dtype
            )

        if call != "end":
            assert self._driver["contexts"] == 1
            assert self._driver.driver.cuStreamSynchronize(c_void_p(stream)) == 0
        if call == "send":
            assert peer != rank or self._nccl.stand_in_is_batching()
            self._mail[peer, rank].put(at(send).copy())
        elif call == "receive":
            waiting.append((at(receive), self._mail[rank, peer]))
        elif call != "end":
            sent = at(send, 2 if call == "reduce_scatter" else 1)
            target = at(receive, 2 if call == "all_gather" else 1)
            in_place = (
                {"all_gather": -1, "reduce_scatter": 1}.get(call, 0) * rank * count * dtype.itemsize
            )
            assert receive - send == in_place or not np.shares_memory(sent, target)
            for to in (0, 1):
                self._mail[to, rank].put(sent.copy())
            both = np.stack([self._mail[rank, source].get(timeout=60) for source in (0, 1)])
            with np.errstate(over="ignore"):
                reduced = getattr(np, op.decode())(*both)
            target[:] = {
                "all_reduce": reduced,
                "reduce_scatter": reduced[rank * count :][:count],
                "all_gather": both.ravel(),
                "broadcast": both[peer],
            }[call]
        while waiting and not self._nccl.stand_in_is_batching():
            target, mail = waiting.pop(0)
            target[:] = mail.get(timeout=60)


def main(folder):
    driver = StandIn(folder)
    for name, value in (driver.defaults | {"memory:1": 1 << 30}).items():
        driver[name] = value
    os.environ.update(dict.fromkeys(driver.variables, str(driver.path)), CANCHO_GPU_DEVICE="cuda")
    network, hccl = Network(driver, ctypes.CDLL(os.environ["CANCHO_GPU_NCCL"])), client.library()
    ok(hccl.aclInit(None))

    def run_rank(rank):
        ok(hccl.aclrtSetDevice(rank))
        comm = ranks.joined(rank, folder / "root")
        ranks.check_collectives(rank, comm, unreduced=[np.int16, np.uint16])
        ranks.check_refusals(rank, comm)
        return comm

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run_rank, (0, 1))
    x = ranks.uploaded(np.zeros(2, np.float32))
    with pytest.raises(AclError, match="not on the communicator's device"):
        ok(hccl.HcclBroadcast(x, 2, ranks.FLOAT, 0, second, None))
    network.is_failing = True
    with pytest.raises(AclError, match="NCCL failed: the stand-in refused"):
        ok(hccl.HcclBroadcast(x, 2, ranks.FLOAT, 0, first, None))
    for comm in (first, second):
        ok(hccl.HcclCommDestroy(comm))
    print("both ranks agree")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
