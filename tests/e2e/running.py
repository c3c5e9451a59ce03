"""Running the program as a user does."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.e2e.forking import ForkingPopen

ROOT = Path(__file__).parents[2]
FAULTS = "tests.e2e.faults"
PROGRAM = (sys.executable, "-m", "ddp_bench")
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def start(*command, cwd=None, fork=False, **env):
    """`fork` saves most of the time: see forking.py."""
    return (ForkingPopen if fork else subprocess.Popen)(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **ENVIRONMENT, **{name: str(value) for name, value in env.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=150)
    finally:
        process.kill()
    assert status is None or process.returncode == status, out + err
    return out, err


def program(*arguments, status=0, **how):
    return finish(start(*PROGRAM, *arguments, **how), status)


def document(*arguments, **how):
    return json.loads(program(*arguments, "--json", **how)[0])


def torchrun(*arguments, ranks=2, nodes=1, node=0, port=None, **how):
    """A static rendezvous on loopback."""
    where = "--master-addr", "127.0.0.1", "--master-port", port or free_port()
    shape = "--nproc-per-node", ranks, "--nnodes", nodes, "--node-rank", node
    return start(sys.executable, "-m", "torch.distributed.run", *where, *shape, *arguments, **how)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def by_workers(run):
    return {trial["settings"]["num_workers"]: trial for trial in run["trials"]}
