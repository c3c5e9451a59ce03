"""Finds the job's other ranks when `autotune` is called before `init_process_group`."""

import os
import time
from datetime import timedelta

import torch.distributed as dist

from ddp_bench.base.process.launchers import ranks_on_node
from ddp_bench.base.suppression import suppress
from ddp_bench.trials.ranks.control_group import ControlGroup


def local_ranks() -> int:
    """The number of ranks on this node, as the launcher gives it. It is 1 once there is a process
    group, because the ranks can then count each other."""
    if dist.is_available() and dist.is_initialized():
        return 1
    return ranks_on_node() or 1


def join_by_launcher(wait_s: float) -> ControlGroup | None:
    """Meets the other ranks in the store that torchrun keeps for this job. None where there is no
    such store, or where some rank does not call within `wait_s`; all ranks agree on which."""
    env = os.environ
    has_store = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    size = int(env.get("WORLD_SIZE", 1)) if has_store else 1
    store = None
    if size > 1 and dist.is_available() and not dist.is_initialized():
        with suppress(RuntimeError, KeyError):
            timeout = timedelta(seconds=wait_s)
            store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=timeout)
    if store is None:
        return None
    rank = int(env["RANK"])
    prefix = f"ddp_bench/early/{env.get('TORCHELASTIC_RESTART_COUNT')}"
    # Each call of autotune meets under its own prefix, by this rank's count of its calls.
    calls = store.add(f"{prefix}/calls/{rank}", 1)
    meeting = dist.PrefixStore(f"{prefix}/{calls}", store)
    deadline = time.monotonic() + wait_s
    present = meeting.add("arrived", 1)
    while present < size and time.monotonic() < deadline and not meeting.check(["complete"]):
        time.sleep(0.005)
        present = meeting.add("arrived", 0)
    # The first rank to stop waiting decides for all whether the meeting is complete.
    verdict: object = meeting.compare_set("complete", "", str(present == size))
    return ControlGroup(meeting, rank, size) if verdict == b"True" else None
