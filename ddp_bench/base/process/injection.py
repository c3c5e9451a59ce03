"""Gets our code into every Python process that a user's command starts, through the environment."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from ddp_bench.base.location import PACKAGE_FOLDER

Mode = Literal["watch", "tune", "take over"]

_SITE = str(PACKAGE_FOLDER / "commands" / "site")


def command_environment(
    mode: Mode, folder: Path, base: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """The environment in which each process calls `api.injected.start` once torch is imported.

    `folder` must exist. The processes find it with `exchange_folder()`.
    """
    paths = filter(None, [_SITE, base.get("PYTHONPATH")])
    return {
        **base,
        "PYTHONPATH": os.pathsep.join(paths),
        "DDP_BENCH_MODE": mode,
        "DDP_BENCH_FOLDER": str(folder),
        "DDP_BENCH_STACKS": str(folder / "stacks"),
    }


def exchange_folder() -> Path:
    """Inside the command: the folder that it shares with the process that launched it."""
    return Path(os.environ["DDP_BENCH_FOLDER"])


def why_no_loader(folder: Path) -> str:
    """Explains a command in which no DataLoader was seen: the likely cause, and what to do."""
    # Each process that imported torch left a note, which is empty unless we failed in it.
    notes = [path.read_text() for path in folder.glob("*.torch")]
    if failure := next(filter(None, notes), None):
        return f"{failure}. Install ddp-bench in the Python that runs the training."
    if notes:
        return (
            "The command imported torch, but took no batch from a torch.utils.data.DataLoader. "
            "It may have ended early, or it loads its data in another way."
        )
    return (
        "No Python process of the command imported torch where ddp-bench could see it. "
        "python -I, -E and -S, a script that overwrites PYTHONPATH, a container and another node "
        "(srun, ssh) all hide it: put ddp-bench inside them, directly around the launcher."
    )
