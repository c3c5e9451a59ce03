"""The tasks of an `srun` as the ranks of one job, described by torchrun's variables."""

import os
import re


def task_count() -> int:
    """The tasks that `srun` started together with this one; 1 in a batch script or a shell."""
    if not os.environ.keys() & {"SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID", "SLURM_STEPID"}:
        return 1
    if "SLURM_PTY_PORT" in os.environ:  # srun --pty: only the first task has the user's shell
        return 1
    return int(_variable("STEP_NUM_TASKS", "NTASKS") or 1)


def rank_variables() -> dict[str, str]:
    """What torchrun would have set. The user's own MASTER_ADDR and MASTER_PORT are kept."""
    node = _variable("NODEID") or "0"
    tasks = _tasks_per_node(_variable("STEP_TASKS_PER_NODE", "TASKS_PER_NODE"))
    address = _first_host(_variable("STEP_NODELIST", "JOB_NODELIST")) if tasks[1:] else "127.0.0.1"
    # Jobs and steps that share a node need different ports.
    step = 31 * int(_variable("JOB_ID") or 0) + int(_variable("STEP_ID") or 0)
    return {
        "RANK": _variable("PROCID"),
        "WORLD_SIZE": str(task_count()),
        "LOCAL_RANK": _variable("LOCALID"),
        "LOCAL_WORLD_SIZE": str(tasks[int(node)]),
        "GROUP_RANK": node,
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", address),
        "MASTER_PORT": os.environ.get("MASTER_PORT", str(20000 + step % 10000)),
    }


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(f"SLURM_{name}") for name in names)), "")


def _tasks_per_node(text: str) -> list[int]:
    """Reads "8(x2),4" as [8, 8, 4]."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text) or [(task_count(), "")]
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def _first_host(hosts: str) -> str:
    """Reads "gpu[03-05,09],big1" as gpu03."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]
