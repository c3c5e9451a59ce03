"""The main function of a rank that `LocalExecutor` started: it runs one task after another."""

import faulthandler
import gc
import os
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from ddp_bench.base.logs import log_to_stderr
from ddp_bench.base.process.heartbeat import Heartbeat, enable_stack_dumps
from ddp_bench.base.process.process_tree import die_with, keep_temporaries_in
from ddp_bench.trials.ranks.channels import serve

if TYPE_CHECKING:
    from ddp_bench.trials.measure.rank import Rank


def main(folder: str, channel: int, lifeline: int, cuda: bool) -> None:
    """Joins the other ranks and serves the parent.

    `folder` is the job's scratch folder. `channel` is the descriptor of the socket to the parent,
    and `lifeline` that of the pipe whose closing ends this process.
    """
    die_with(lifeline)
    log_to_stderr()
    os.set_inheritable(channel, False)
    number = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    scratch = Path(folder)
    parent = Connection(channel)
    faulthandler.enable(os.open(scratch / f"crash-{number}", os.O_WRONLY | os.O_CREAT))
    enable_stack_dumps()
    keep_temporaries_in(scratch)
    heartbeat = Heartbeat(scratch / f"heartbeat-{number}")

    def start() -> "Rank":
        gc.disable()  # collecting takes a tenth of the import's time
        import torch.distributed as dist

        from ddp_bench.trials.ranks.control_group import ControlGroup
        from ddp_bench.trials.ranks.process_group import join

        gc.enable()
        store = dist.FileStore(str(scratch / "store"), size)
        return join(store, ControlGroup(store, number, size), cuda, scratch, heartbeat)

    serve(parent, number, start)
