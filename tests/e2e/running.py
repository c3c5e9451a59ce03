"""Running the program as a user does."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from bench.common.ports import free_port
from tests.e2e.forking import ForkingPopen

ROOT = Path(__file__).parents[2]
FAULTS = "tests.e2e.faults"
PROGRAM = (sys.executable, "-m", "ddp_bench")
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
STARTED = []  # conftest.py ends these after each test


def start(*command, cwd=None, fork=False, **env):
    """`fork` saves most of the time: see forking.py."""
    process = (ForkingPopen if fork else subprocess.Popen)(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **ENVIRONMENT, **{name: str(value) for name, value in env.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    STARTED.append(process)
    return process


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=150)
    except BaseException:
        end_tree(process)
        raise
    assert status is None or process.returncode == status, out + err
    return out, err


def end_tree(process):
    """Kills a process from `start` and all that it started. Orphans are found by their session."""
    if process.returncode is not None and psutil.pid_exists(process.pid):
        return  # an id is used again only when its session is empty
    tree, sessions = {}, {process.pid}
    while found := [each for each in _members(tree, sessions) if each.pid not in tree]:
        for member in found:
            tree[member.pid] = member
            sessions.add(member.pid)  # torchrun gives each rank a session
            with contextlib.suppress(psutil.Error):
                member.suspend()  # so that it starts no more
    for member in tree.values():
        with contextlib.suppress(psutil.Error):
            member.kill()
    process.kill()
    process.wait()


def _members(parents, sessions):
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if (each := psutil.Process(pid)).ppid() in parents or os.getsid(pid) in sessions:
                yield each


def program(*arguments, status=0, **how):
    return finish(start(*PROGRAM, *arguments, **how), status)


def document(*arguments, **how):
    return json.loads(program(*arguments, "--json", **how)[0])


def torchrun(*arguments, ranks=2, nodes=1, node=0, port=None, **how):
    """A static rendezvous on loopback."""
    where = "--master-addr", "127.0.0.1", "--master-port", port or free_port()
    shape = "--nproc-per-node", ranks, "--nnodes", nodes, "--node-rank", node
    return start(sys.executable, "-m", "torch.distributed.run", *where, *shape, *arguments, **how)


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
