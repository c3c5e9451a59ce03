"""A rank of the user's command, from the moment at which it hands its loader over."""

from __future__ import annotations

import faulthandler
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ddp_bench.base.errors import UserError
from ddp_bench.base.process.heartbeat import STACKS_VARIABLE, Heartbeat, enable_stack_dumps
from ddp_bench.base.process.process_tree import KillForksOnExit, keep_temporaries_in
from ddp_bench.base.suppression import suppress
from ddp_bench.loader.inspection.ranks import rank_and_world_size
from ddp_bench.trials.measure.rank import Rank
from ddp_bench.trials.ranks.channels import serve
from ddp_bench.trials.ranks.command import TAKEN, kill_all
from ddp_bench.trials.ranks.command_spec import CommandFolder, TakenLoader
from ddp_bench.trials.ranks.control_group import ControlGroup
from ddp_bench.trials.ranks.failures import Raised
from ddp_bench.trials.ranks.process_group import join


def hand_over(
    folder: CommandFolder,
    taken: Any,
    name: str,
    others: tuple[str, ...],
    may_train: tuple[str, ...],
    single_reader: bool,
) -> NoReturn:
    """Gives the `taken` loader to the executor, and runs its tasks until it ends this process.

    The other arguments are the fields of `TakenLoader`.
    """
    TAKEN.append(taken)
    with _parent(folder) as parent:
        number, size = (0, 1) if single_reader else rank_and_world_size()
        if int(os.environ.get("LOCAL_WORLD_SIZE", size)) < size:
            raise UserError("The job spans several nodes: give a command that runs on this one.")
        backend = str(dist.get_backend()) if dist.is_initialized() else None
        parent.send(
            TakenLoader(name, others, number, size, os.getpid(), single_reader, backend, may_train)
        )
        faulthandler.enable(os.open(folder.path / f"crash-{number}", os.O_WRONLY | os.O_CREAT))
        os.environ[STACKS_VARIABLE] = str(folder.path / "stacks")
        enable_stack_dumps()
        keep_temporaries_in(folder.path)
        KillForksOnExit()
        with torch.inference_mode(False), torch.enable_grad():  # it may be a validation loader
            serve(parent, number, lambda: _join(folder, number, size))
    os._exit(1)


def refuse(folder: CommandFolder, message: str) -> NoReturn:
    """Has the executor raise a `UserError`, and end this process."""
    with _parent(folder):
        raise UserError(message)


@contextmanager
def _parent(folder: CommandFolder) -> Iterator[Connection[Any, Any]]:
    """The connection to the executor. The block's end is the command's: it never returns."""
    with suppress(ValueError):  # off the main thread
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(number, signal.SIG_DFL)  # the script's handlers may save a checkpoint
    try:
        with socket.socket(socket.AF_UNIX) as link, folder.socket_address() as address:
            link.settimeout(None)
            link.connect(address)
            parent = Connection(link.detach())
        try:
            yield parent
        except Exception as error:
            parent.send(Raised.of(error))
            parent.poll(None)
    finally:  # reached only if the executor has died
        with suppress(OSError, ValueError):
            kill_all(int(folder.pid.read_text()))
        os._exit(1)


def _join(folder: CommandFolder, number: int, size: int) -> Rank:
    """Makes this process a `Rank`, with the script's process group and device where it has them."""
    store = dist.FileStore(str(folder.path / "store"), size)
    control = ControlGroup(store, number, size)
    heartbeat = Heartbeat(folder.heartbeat(number))
    cuda = torch.cuda.is_initialized()
    if dist.is_initialized():
        device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
        return Rank(control, device, folder.path, heartbeat)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.setdefault("LOCAL_RANK", str(number))
    return join(store, control, folder.load_command().cuda, folder.path, heartbeat)
