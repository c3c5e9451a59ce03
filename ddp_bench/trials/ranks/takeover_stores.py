"""Moves a command's rendezvous to ports and files of its own.

Two versions of a script run at once, and both may name one port: torchrun's and Accelerate's
default, a MASTER_PORT in the code, or a `tcp://` or `file://` address. All of them end in a store.
"""

import hashlib
import os
import socket
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ddp_bench.base.suppression import suppress


def use_private_stores(folder: Path) -> None:
    """Redirects every store that this process opens. All the command's processes use one folder."""
    stock_tcp = dist.TCPStore.__init__
    stock_file = dist.FileStore.__init__

    def open_tcp(store: Any, host_name: str, port: int, *args: Any, **kwargs: Any) -> None:
        # Port 0 picks a free one, and a socket that is already listening cannot be moved.
        if port and kwargs.get("master_listen_fd") is None:
            port = _private_port(folder, port)
        stock_tcp(store, host_name, port, *args, **kwargs)
        _agree(folder, store.port, store.port)  # others may now be told the real port

    def open_file(store: Any, file_name: str, *args: Any, **kwargs: Any) -> None:
        name = hashlib.sha256(os.fsencode(os.path.abspath(file_name))).hexdigest()[:16]
        stock_file(store, str(folder / f"store-{name}"), *args, **kwargs)

    dist.TCPStore.__init__ = open_tcp  # type: ignore[method-assign, assignment]
    dist.FileStore.__init__ = open_file  # type: ignore[method-assign, assignment]


def _private_port(folder: Path, port: int) -> int:
    """The free port that stands in for `port`, the same in all of the command's processes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free = probe.getsockname()[1]
    return _agree(folder, port, _agree(folder, free, free))


def _agree(folder: Path, port: int, proposal: int) -> int:
    """Returns what `port` stands for, which is the first process's proposal.

    The answer is kept as a symbolic link, since creating one is atomic.
    """
    link = folder / f"port-{port}"
    with suppress(FileExistsError):
        link.symlink_to(str(proposal))
    return int(os.readlink(link))
