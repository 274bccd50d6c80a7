"""libhccl: two processes over a real MPI, and two threads over a stand-in for NCCL."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.tools import installed, tool

from ascend import ranks
from ascend.client import AclError, ok

HERE = Path(__file__).parent
TABLE = {"server_list": [{"device": [{"rank_id": "0"}]}, {"device": [{"rank_id": "1"}]}]}


def output_of(*words, **variables):
    env = (
        os.environ
        | {"PYTHONPATH": os.pathsep.join(sys.path), "CANCHO_GPU_DEVICE": "cpu"}
        | variables
    )
    done = subprocess.run(
        list(map(str, words)), env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_two_processes_agree_with_numpy_over_mpi(tmp_path, request):
    (tmp_path / "ranks.json").write_text(json.dumps(TABLE), "utf-8-sig")
    fused_count = 99 if request.config.getoption("--long") else 1
    first, second = (
        ["-n", 1, sys.executable, "-m", "ascend.ranks", rank, tmp_path, fused_count]
        for rank in (0, 1)
    )

    printed = output_of(tool("mpiexec"), *first, ":", *second)

    assert "rank 0 agrees" in printed and "rank 1 agrees" in printed


def test_two_gpus_agree_with_numpy_over_a_stand_in_for_nccl(tmp_path):
    folders = [
        installed("nvidia/nccl/include", "nvidia-nccl-cu13"),
        installed("nvidia/cu13/include", "nvidia-cuda-runtime"),
    ]
    nccl = tmp_path / "libnccl.so"
    includes = [f"-I{folder}" for folder in folders]
    output_of(tool("c++"), "-shared", "-fPIC", *includes, HERE / "stand_in_nccl.cpp", "-o", nccl)

    printed = output_of(
        sys.executable,
        "-m",
        "ascend.over_nccl",
        tmp_path,
        CANCHO_GPU_NCCL=str(nccl),
        CANCHO_GPU_CACHE=str(tmp_path),
    )

    assert "both ranks agree" in printed


def test_a_group_that_cannot_be_formed_says_why(acl, tmp_path, monkeypatch):
    monkeypatch.setenv("CANCHO_GPU_MPI", str(tmp_path / "libmpi.so"))
    info, comm = ctypes.create_string_buffer(4108), ctypes.byref(ctypes.c_void_p())
    ok(acl.HcclGetRootInfo(info))
    (tmp_path / "cut.json").write_text(json.dumps(TABLE)[:-9])
    for status, words, function, *arguments in [
        (ranks.UNAVAIL, "install MPICH or Open MPI", acl.HcclCommInitRootInfo, 2, info, 0),
        (ranks.PARA, "`rank` is 2, but the group has 2", acl.HcclCommInitRootInfo, 2, info, 2),
        (ranks.PARA, "not from `HcclGetRootInfo`", acl.HcclCommInitRootInfo, 2, bytes(4108), 0),
        (ranks.PTR, "`rootInfo` is null", acl.HcclCommInitRootInfo, 2, None, 0),
        (
            ranks.PARA,
            "cut.json` cannot be read",
            acl.HcclCommInitClusterInfo,
            bytes(tmp_path / "cut.json"),
            0,
        ),
    ]:
        with pytest.raises(AclError, match=words) as raised:
            ok(function(*arguments, comm))
        assert raised.value.status == status
