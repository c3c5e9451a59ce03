"""Reads what a launcher (torchrun, mpirun or srun) tells a process through its environment.

Nothing here needs torch or a process group.
"""

import os
import re

_RANKS_ON_NODE_VARIABLES = (
    "LOCAL_WORLD_SIZE",  # torchrun; it comes first, since srun or mpirun may have started torchrun
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MPI_LOCALNRANKS",  # MPICH
)


def ranks_on_node() -> int | None:
    """The number of ranks that the launcher started on this node, or None if no launcher says.

    Ranks that the script starts by itself, as with `torch.multiprocessing.spawn`, are not counted.
    """
    for name in _RANKS_ON_NODE_VARIABLES:
        value = os.environ.get(name, "").strip()
        if value.isdecimal() and int(value) > 0:
            return int(value)
    # Only the step's own variable counts: a batch script has SLURM_TASKS_PER_NODE, but runs alone.
    return _entry_of_this_node(_slurm("STEP_TASKS_PER_NODE"))


def under_torchrun() -> bool:
    """Whether this process is a rank that torchrun started."""
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


def slurm_task_count() -> int:
    """The number of tasks that `srun` started, this one included; 1 in a batch script or shell."""
    if not os.environ.keys() & {"SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID", "SLURM_STEPID"}:
        return 1
    if "SLURM_PTY_PORT" in os.environ:  # srun --pty: only the first task has the user's shell
        return 1
    return int(_slurm("STEP_NUM_TASKS", "NTASKS") or 1)


def slurm_tasks_on_node() -> int | None:
    """The number of tasks that Slurm has allotted to this node, or None outside Slurm."""
    return _entry_of_this_node(_slurm("STEP_TASKS_PER_NODE", "TASKS_PER_NODE"))


def slurm_rank_variables() -> dict[str, str]:
    """The environment variables that torchrun would have set for this task of an `srun`.

    The user's own MASTER_ADDR and MASTER_PORT are kept.
    """
    tasks = slurm_task_count()
    tasks_here = slurm_tasks_on_node() or tasks
    several_nodes = tasks_here < tasks
    address = _first_host(_slurm("STEP_NODELIST", "JOB_NODELIST")) if several_nodes else "127.0.0.1"
    # Jobs and steps that share a node need different ports.
    step = 31 * int(_slurm("JOB_ID") or 0) + int(_slurm("STEP_ID") or 0)
    return {
        "RANK": _slurm("PROCID"),
        "WORLD_SIZE": str(tasks),
        "LOCAL_RANK": _slurm("LOCALID"),
        "LOCAL_WORLD_SIZE": str(tasks_here),
        "GROUP_RANK": _slurm("NODEID") or "0",
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", address),
        "MASTER_PORT": os.environ.get("MASTER_PORT", str(20000 + step % 10000)),
    }


def _slurm(*names: str) -> str:
    """The first of these SLURM_ variables that has a value, or the empty string."""
    values = (os.environ.get(f"SLURM_{name}") for name in names)
    return next(filter(None, values), "")


def _entry_of_this_node(counts: str) -> int | None:
    """This node's number in one of Slurm's lists by node, where "8(x2),4" means [8, 8, 4]."""
    by_node: list[int] = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        by_node += [int(count)] * int(repeats or 1)
    if not by_node:
        return None
    node = int(_slurm("NODEID") or 0)
    return by_node[node] if node < len(by_node) else by_node[0]


def _first_host(hosts: str) -> str:
    """The first name in one of Slurm's lists of hosts: "gpu[03-05,09],big1" gives gpu03."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]
