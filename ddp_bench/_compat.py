"""Every use of a private name of torch, multiprocessing or Lightning.

Any release may change these. `tests/test_compat.py` checks each name in `PRIVATE_NAMES`, and so
says which one has broken. Imports are lazy, because the command's own process has no torch.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import select
import time
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

# By a module's name, or by a description of the object that has the attributes.
PRIVATE_NAMES = {
    "torch.distributed.distributed_c10d": ("_get_default_store", "_abort_process_group"),
    "torch.utils.data._utils.pin_memory": ("pin_memory",),
    "torch.utils.data._utils.signal_handling": (
        "_SIGCHLD_handler_set",
        "_set_SIGCHLD_handler",
        "_remove_worker_pids",
    ),
    "torch.utils.data._utils.worker": ("_worker_info",),
    "multiprocessing.forkserver": ("_forkserver",),
    "multiprocessing.process": ("_children",),
    "multiprocessing.util": ("_finalizer_registry", "_run_after_forkers"),
    "a DataLoader": ("_iterator", "_DataLoader__multiprocessing_context"),
    "a DataLoader's iterator": (
        "_data_queue",
        "_index_queues",
        "_shutdown",
        "_shutdown_workers",
        "_task_info",
        "_worker_pids_set",
        "_worker_result_queue",
        "_workers",
        "_workers_done_event",
    ),
    "an iterator that pins": ("_pin_memory_thread", "_pin_memory_thread_done_event"),
    "a Process": ("_config", "_popen"),
    "a Queue": ("_reader", "_writer", "_thread"),
    "an Event": ("_flag",),
    "a RawValue": ("_wrapper",),
    "a Thread": ("_invoke_excepthook",),
    "a Lightning Trainer": ("_accelerator_connector",),
}

# Keys in `vars(loader)`.
LOADER_ITERATOR = "_iterator"  # kept between epochs when the workers are persistent
LOADER_CONTEXT = "_DataLoader__multiprocessing_context"

_RELEASE_S = 2.0  # the kernel may hold a killed process, as it does on a dead network mount


def worker_processes(iterator: Any) -> list[BaseProcess]:
    """The worker processes of a DataLoader's iterator; none if it loads in this process."""
    return list(getattr(iterator, "_workers", ()))


def ignore_worker_deaths(iterator: Any) -> None:
    """Takes the workers out of torch's SIGCHLD handler, which raises anywhere in the main thread
    when one dies. `next(iterator)` still raises then, after up to 5 s."""
    from torch.utils.data._utils import signal_handling

    if getattr(iterator, "_worker_pids_set", False):
        signal_handling._remove_worker_pids(id(iterator))  # type: ignore[attr-defined]
        iterator._worker_pids_set = False


def stop_persistent_workers(loader: Any) -> None:
    """Ends the workers that a loader keeps between epochs, by torch's own orderly shutdown."""
    iterator, loader._iterator = loader._iterator, None
    if worker_processes(iterator):
        iterator._shutdown_workers()


def stop_iterator(iterator: Any, grace_s: float = 0.0) -> None:
    """Ends an iterator's workers and pin thread, silently, and releases all that they held.

    Workers that have not left after `grace_s` are killed; torch would wait 10 s for each. A killed
    worker keeps any lock that the dataset shares between processes, so allow a batch's time where
    the workers are healthy. Batches already received stay valid. Do not use the iterator again.
    """
    workers = worker_processes(iterator)
    if not workers or iterator._shutdown:
        return
    ignore_worker_deaths(iterator)
    iterator._shutdown = True
    if pin_thread := getattr(iterator, "_pin_memory_thread", None):
        pin_thread._invoke_excepthook = lambda thread: None  # its worker is about to vanish
        iterator._pin_memory_thread_done_event.set()
    iterator._workers_done_event._flag.release()  # set() takes a lock that a dead worker may hold
    for queue in iterator._index_queues:
        queue.put(None)
    _join(workers, grace_s)
    _kill(workers)
    results = iterator._worker_result_queue
    if pin_thread:  # it may be waiting for the rest of a message: zeros end one, and are invalid
        _unblock(pin_thread, results._writer, lambda pipe: os.write(pipe, bytes(select.PIPE_BUF)))
    for queue in iterator._index_queues:
        queue.close()
        _unblock(queue._thread, queue._reader, lambda pipe: os.read(pipe, 2**16))
    results._reader.close()
    results._writer.close()
    iterator._index_queues, iterator._task_info = [], {}
    iterator._data_queue = iterator._worker_result_queue = iterator._workers_done_event = None


def _join(workers: Iterable[BaseProcess], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    for worker in workers:
        worker.join(max(0.0, deadline - time.monotonic()))


def _kill(workers: list[Any]) -> None:
    """Kills workers, and removes the sockets and shared memory that they would have removed."""
    sockets = {path for worker in workers if worker.is_alive() for path in _sockets(worker.pid)}
    for worker in workers:
        worker.kill()
    _join(workers, _RELEASE_S)
    own_folder = _process_config().get("tempdir")
    for path in sockets and sockets - _sockets(os.getpid()):
        with contextlib.suppress(OSError):
            path.unlink()
            if str(path.parent) != own_folder:
                path.parent.rmdir()
    for worker in workers:
        for path in Path("/dev/shm").glob(f"torch_{worker.pid}_*"):
            if str(path) not in Path("/proc/self/maps").read_text():  # not a batch that we hold
                path.unlink(missing_ok=True)
        if not worker.is_alive():
            worker._popen.close()  # its pipes; after worker.close(), torch 2.6 fails at exit


def _sockets(pid: int) -> set[Path]:
    """The sockets on which `multiprocessing` hands a process's descriptors to others."""
    with contextlib.suppress(psutil.Error):
        paths = (Path(str(link.laddr)) for link in psutil.Process(pid).net_connections("unix"))
        return {path for path in paths if path.name.startswith(("listener-", "sock-"))}
    return set()


def _unblock(thread: Any, end: Any, move_bytes: Callable[[int], object]) -> None:
    """Serves the far end of a thread's pipe until the thread has finished."""
    deadline = time.monotonic() + _RELEASE_S
    with contextlib.suppress(OSError), open(os.dup(end.fileno()), "rb", buffering=0) as pipe:
        os.set_blocking(pipe.fileno(), False)
        while thread.is_alive() and time.monotonic() < deadline:
            try:
                move_bytes(pipe.fileno())
            except BlockingIOError:
                thread.join(0.001)
    thread.join(max(0.0, deadline - time.monotonic()))


def install_sigchld_handler() -> None:
    """Installs torch's handler now, as the first DataLoader with workers would."""
    from torch.utils.data._utils import signal_handling

    signal_handling._set_SIGCHLD_handler()


def pin_memory(batch: Any) -> Any:
    """A batch in pinned memory, as the pin thread would make it."""
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(batch)


def set_worker_info(info: Any) -> Any:
    """Makes `get_worker_info()` return `info` in this process. Returns what it replaces."""
    from torch.utils.data._utils import worker

    previous, worker._worker_info = worker._worker_info, info
    return previous


def default_store() -> Any:
    """The store of the default process group, which every rank can reach."""
    from torch.distributed import distributed_c10d

    return distributed_c10d._get_default_store()


def abort_process_groups() -> None:
    """Aborts NCCL's communicators. All ranks must call it, with async error handling off."""
    from torch.distributed import distributed_c10d

    distributed_c10d._abort_process_group()


def forget_parent() -> None:
    """In a child of `os.fork`: drops the parent's children, finalizers, fork server and SIGCHLD
    handler, so that the child can start workers of its own."""
    from multiprocessing import forkserver, process, util

    from torch.utils.data._utils import signal_handling

    process._children = set()  # type: ignore[attr-defined]
    _process_config().pop("daemon", None)
    util._finalizer_registry.clear()  # type: ignore[attr-defined]
    util._run_after_forkers()  # type: ignore[attr-defined]
    forkserver._forkserver.__init__()  # type: ignore[misc]
    signal_handling._SIGCHLD_handler_set = False


def set_multiprocessing_tempdir(folder: Path) -> None:
    """Has this process and its workers keep their sockets in `folder`."""
    _process_config()["tempdir"] = str(folder)


def _process_config() -> dict[str, Any]:
    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


def is_raw_value(value: object) -> bool:
    """Whether `multiprocessing.RawValue` made it."""
    return all(hasattr(value, name) for name in ("_wrapper", "_type_", "value"))


def lightning_adds_sampler(trainer: Any) -> bool:
    """Whether this Trainer will put a DistributedSampler into a loader that has none."""
    connector = getattr(trainer, "_accelerator_connector", None)
    return bool(connector and connector.use_distributed_sampler and connector.is_distributed)
