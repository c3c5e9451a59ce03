"""Every use of a private name of torch, multiprocessing or Lightning.

Any release may change these. `tests/base/test_compat.py` checks each name in `PRIVATE_NAMES`, and
so says which one has broken. Imports are lazy, because the command's own process has no torch.
"""

from __future__ import annotations

import ctypes
import functools
import multiprocessing
import os
import random
import select
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Protocol

from ddp_bench.base.suppression import suppress

# By a module's name, or by a description of the object that has the attributes.
PRIVATE_NAMES = {
    "ctypes": ("_SimpleCData",),
    "torch": ("_C",),
    "torch._C": ("_dynamo", "_set_deterministic_algorithms"),
    "torch._utils": ("ExceptionWrapper",),
    "torch.distributed.distributed_c10d": (
        "_abort_process_group",
        "_get_default_store",
        "_update_default_pg",
        "_world",
    ),
    "torch.multiprocessing": ("_set_thread_name",),
    "torch.utils.data._utils.collate": ("collate_tensor_fn", "default_collate_fn_map"),
    "torch.utils.data._utils.fetch": ("_MapDatasetFetcher",),
    "torch.utils.data._utils.pin_memory": ("pin_memory",),
    "torch.utils.data._utils.signal_handling": (
        "_SIGCHLD_handler_set",
        "_remove_worker_pids",
        "_set_SIGCHLD_handler",
        "_set_worker_signal_handlers",
    ),
    "torch.utils.data._utils.worker": ("WorkerInfo", "_generate_state", "_worker_info"),
    "torch.utils.data.dataloader": ("_BaseDataLoaderIter",),
    "multiprocessing.forkserver": ("_forkserver",),
    "multiprocessing.process": ("_children",),
    "multiprocessing.util": ("_finalizer_registry", "_run_after_forkers"),
    "a DataLoader": (
        "_DataLoader__multiprocessing_context",
        "_get_iterator",
        "_index_sampler",
        "_iterator",
    ),
    "a DataLoader's iterator": (
        "_base_seed",
        "_collate_fn",
        "_data_queue",
        "_index_queues",
        "_index_sampler",
        "_next_data",
        "_next_index",
        "_num_workers",
        "_rcvd_idx",
        "_reset",
        "_sampler_iter",
        "_send_idx",
        "_shutdown",
        "_shutdown_workers",
        "_task_info",
        "_try_get_data",
        "_worker_pids_set",
        "_worker_result_queue",
        "_workers",
        "_workers_done_event",
    ),
    "an iterator that pins": ("_pin_memory_thread", "_pin_memory_thread_done_event"),
    "a storage": ("_new_using_fd_cpu", "_share_fd_cpu_"),
    "a tensor": ("_version",),
    "multiprocessing.resource_tracker": ("_resource_tracker",),
    "a resource tracker": ("_fd",),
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

# Frames that the stack sampler knows, by module and function; and the module of a worker's loop.
FETCHING = "torch.utils.data._utils.fetch", "fetch"
DRAWING = "torch.utils.data.dataloader", "_next_index"
WORKER_MODULE = "torch.utils.data._utils.worker"

COMPILER = "torch._dynamo"  # in `sys.modules`, once torch.compile may be running

_RELEASE_S = 2.0  # the kernel may hold a killed process, as it does on a dead network mount


def worker_processes(iterator: Any) -> list[BaseProcess]:
    """The worker processes of a DataLoader's iterator; none if it loads in this process."""
    return list(getattr(iterator, "_workers", ()))


def is_resizable(iterator: Any) -> bool:
    """Whether it is one of ours, which has torch's private names too."""
    return hasattr(iterator, "source")


def ignore_worker_deaths(iterator: Any) -> None:
    """Takes the workers out of torch's SIGCHLD handler.

    That raises anywhere in the main thread when one dies. `next(iterator)` still raises then, after
    up to 5 s.
    """
    from torch.utils.data._utils import signal_handling

    if getattr(iterator, "_worker_pids_set", False):
        signal_handling._remove_worker_pids(id(iterator))  # type: ignore[attr-defined]
        iterator._worker_pids_set = False


def stop_persistent_workers(loader: Any) -> None:
    """Ends the workers that a loader keeps between epochs, by torch's own orderly shutdown."""
    iterator = loader._iterator
    loader._iterator = None
    if worker_processes(iterator):
        iterator._shutdown_workers()


def stop_iterator(iterator: Any, grace_s: float = 0.0) -> None:
    """Ends an iterator's workers and pin thread, silently, and releases all that they held.

    Workers that have not left after `grace_s` are killed; torch would wait 10 s for each. A killed
    worker keeps any lock that the dataset shares between processes, so allow a batch's time where
    the workers are healthy. It also leaves its temporary files: see `keep_temporaries_in`. Batches
    already received stay valid. Do not use the iterator again.
    """
    if is_resizable(iterator):  # it allows its workers what torch does
        iterator.source.close()
        return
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
    iterator._index_queues = []
    iterator._task_info = {}
    iterator._data_queue = iterator._worker_result_queue = iterator._workers_done_event = None


def _join(workers: Iterable[BaseProcess], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    for worker in workers:
        worker.join(max(0.0, deadline - time.monotonic()))


def _kill(workers: list[Any]) -> None:
    for worker in workers:
        worker.kill()
    _join(workers, _RELEASE_S)
    for worker in workers:
        if not worker.is_alive():
            worker._popen.close()  # its pipes; after worker.close(), torch 2.6 fails at exit


def _unblock(thread: Any, end: Any, move_bytes: Callable[[int], object]) -> None:
    """Serves the far end of a thread's pipe until the thread has finished."""
    deadline = time.monotonic() + _RELEASE_S
    with suppress(OSError), open(os.dup(end.fileno()), "rb", buffering=0) as pipe:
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

    previous = worker._worker_info
    worker._worker_info = info
    return previous


def default_store() -> Any:
    """The store of the default process group, which every rank can reach."""
    from torch.distributed import distributed_c10d

    return distributed_c10d._get_default_store()


def observe_default_group(changed: Callable[[Any], None]) -> None:
    """Calls back with each new default process group, and with None as one is destroyed, while its
    store still works. That is below `init_process_group`, under whatever name it was imported."""
    import torch.distributed as dist

    if dist.is_available():
        c10d: Any = dist.distributed_c10d
        stock = c10d._update_default_pg

        def update(pg: Any) -> None:
            stock(pg)
            changed(pg)

        c10d._update_default_pg = update


def process_groups() -> list[tuple[str, tuple[int, ...]]]:
    """The description and the ranks of each process group that this rank is in."""
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        return []
    return [
        (group.group_desc, tuple(sorted(ranks)))
        for group, ranks in dist.distributed_c10d._world.pg_group_ranks.items()
        if isinstance(group, dist.ProcessGroup)  # a number stands for the groups of other ranks
    ]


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
    allow_children()
    util._finalizer_registry.clear()  # type: ignore[attr-defined]
    util._run_after_forkers()  # type: ignore[attr-defined]
    forkserver._forkserver.__init__()  # type: ignore[misc]
    signal_handling._SIGCHLD_handler_set = False


def set_multiprocessing_tempdir(folder: Path) -> None:
    """Has this process and its workers keep their sockets in `folder`."""
    _process_config()["tempdir"] = str(folder)


def set_semaphore_prefix(prefix: str) -> None:
    """Has this process and its workers name their semaphores `/dev/shm/sem.PREFIX-...`."""
    _process_config()["semprefix"] = f"/{prefix}"


def has_resource_tracker() -> bool:
    """Whether this process has, or has inherited, multiprocessing's helper that removes named
    semaphores once their users have gone."""
    from multiprocessing import resource_tracker

    return resource_tracker._resource_tracker._fd is not None  # type: ignore[attr-defined]


def _process_config() -> dict[str, Any]:
    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


def is_raw_value(value: object) -> bool:
    """Whether `multiprocessing.RawValue` made it."""
    return all(hasattr(value, name) for name in ("_wrapper", "_type_", "value"))


def lightning_adds_sampler(trainer: Any) -> bool:
    """Whether this Trainer will put a DistributedSampler into a loader that has none."""
    connector = getattr(trainer, "_accelerator_connector", None)
    return bool(connector and connector.use_distributed_sampler and connector.is_distributed)


# The timed loop.


def on_new_iterator(loader: Any, callback: Callable[[Any], None]) -> None:
    """Calls back with each iterator that the loader makes, however a subclass wraps it."""
    make = loader._get_iterator

    def make_and_tell() -> Any:
        iterator = make()
        callback(iterator)
        return iterator

    vars(loader)["_get_iterator"] = make_and_tell


def poll_while_waiting(iterator: Any, check: Callable[[], None], period_s: float) -> None:
    """Has the iterator call `check`, which may raise, while it waits for a worker. It then also
    notices a worker's death within the period."""
    try_get = iterator._try_get_data

    def polling(timeout: float = period_s) -> Any:
        ends = time.monotonic() + timeout
        while not (answer := try_get(period_s))[0]:
            check()
            if time.monotonic() >= ends:
                break
        return answer

    iterator._try_get_data = polling


def release_pinned_cache() -> None:
    """Gives back the pinned blocks that torch keeps for reuse, where it has a way to."""
    import torch

    if torch.cuda.is_initialized():
        public = getattr(torch.accelerator, "empty_host_cache", None)
        if release := public or getattr(torch._C, "_host_emptyCache", None):
            release()


# The dataset probe.

# Where a Hugging Face Trainer keeps its evaluation loaders when their workers are persistent.
TRAINER_EVAL_LOADERS = "_eval_dataloaders"


def worker_info(worker: int, num_workers: int, seed: int, dataset: Any) -> Any:
    """What `get_worker_info()` returns in such a worker."""
    from torch.utils.data._utils.worker import WorkerInfo

    return WorkerInfo(id=worker, num_workers=num_workers, seed=seed, dataset=dataset)


def observed_worker_info(
    worker: int, num_workers: int, seed: int, dataset: Any, on_read: Callable[[], None]
) -> Any:
    """Like `worker_info`, but it calls back when its id, its seed or the worker count is read."""
    from torch.utils.data._utils.worker import WorkerInfo

    class ObservedWorkerInfo(WorkerInfo):
        """A `WorkerInfo` that reports when the dataset asks which worker it is in."""

        def __getattribute__(self, name: str) -> Any:
            if name in ("id", "num_workers", "seed"):
                on_read()
            return super().__getattribute__(name)

    return ObservedWorkerInfo(id=worker, num_workers=num_workers, seed=seed, dataset=dataset)


def is_loader_iterator(value: object) -> bool:
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    return isinstance(value, _BaseDataLoaderIter)


def fill_empty_tensors() -> None:
    """Has `torch.empty` and its kin return a constant. `torch.use_deterministic_algorithms` would
    also import the compiler, which takes a second."""
    import torch

    torch._C._set_deterministic_algorithms(True, warn_only=True)


# Watching a job.


def compiler_callback_getter() -> Callable[[], object]:
    """A function whose result is true while torch.compile looks at each call of this thread."""
    import torch

    eval_frame = torch._C._dynamo.eval_frame
    return getattr(eval_frame, "get_eval_frame_callback", lambda: True)


class BatchObserver(Protocol):
    """What `observe_iterators` tells of an iterator's batches. See `BatchCosts`."""

    quick_run: Any

    def collate_for(self, loader: Any) -> Callable[[Any], Any]: ...

    def quick_indices(self, indices: Any) -> Any: ...

    def indices(
        self, indices: Any, is_first: bool, draw_s: float, outstanding: int | None
    ) -> Any: ...


def observe_iterators(observer_for: Callable[[Any], BatchObserver | None]) -> None:
    """Has each new iterator of torch or torchdata take its collate function from
    `observer_for(loader)`, and pass its indices through it. The loader itself is unchanged."""
    from torch.utils.data import dataloader

    base: Any = dataloader._BaseDataLoaderIter
    stock_init = base.__init__
    stock_next_index = base._next_index

    @functools.wraps(stock_init)
    def init(iterator: Any, loader: Any) -> None:
        stock_init(iterator, loader)
        known = type(iterator).__module__.startswith(("torch.", "torchdata."))
        if known and (observer := observer_for(loader)):
            iterator.batch_observer = observer
            iterator._collate_fn = observer.collate_for(loader)

    def next_index(iterator: Any) -> Any:
        observer = getattr(iterator, "batch_observer", None)
        if observer and observer.quick_run.is_on and not iterator._num_workers:
            return observer.quick_indices(stock_next_index(iterator))
        began = time.monotonic()
        indices = stock_next_index(iterator)
        if observer:
            sent = iterator._send_idx - iterator._rcvd_idx if iterator._num_workers else None
            # The sampler is kept on the iterator, so that it goes when the script lets go of that.
            is_first = iterator._sampler_iter is not vars(iterator).get("observed_sampler")
            iterator.observed_sampler = iterator._sampler_iter
            return observer.indices(indices, is_first, time.monotonic() - began, sent)
        return indices

    base.__init__ = init
    base._next_index = next_index


# The adaptive loader.


class BatchSource(Protocol):
    """What supplies the batches of a resizable iterator, in place of torch's own workers."""

    def begin_epoch(self, sampler: Any, iterator: Iterator[Any]) -> None: ...

    def next_batch(self) -> Any: ...

    def close(self) -> None: ...

    @property
    def processes(self) -> list[Any]: ...


def new_iterator(loader: Any, make_source: Callable[[int], BatchSource]) -> Iterator[Any]:
    """A DataLoader's iterator whose batches come from `make_source(base_seed)`. Torch's base class
    starts the sampler, draws the seed and gives the warnings, so all that is as it always is."""
    iterator: Iterator[Any] = _iterator_class()(loader, make_source)
    return iterator


@functools.cache
def _iterator_class() -> Any:
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    class ResizableDataLoaderIter(_BaseDataLoaderIter):
        """A DataLoader iterator that takes its batches from a `BatchSource`."""

        def __init__(self, loader: Any, make_source: Callable[[int], BatchSource]) -> None:
            loader.check_worker_number_rationality()
            super().__init__(loader)
            self.source = make_source(int(self._base_seed))
            self._reset(loader, first_iter=True)

        def _reset(self, loader: Any, first_iter: bool = False) -> None:
            super()._reset(loader, first_iter)
            self.source.begin_epoch(self._index_sampler, self._sampler_iter)

        def _next_data(self) -> Any:
            return self.source.next_batch()

        def _shutdown_workers(self) -> None:  # Ultralytics and many scripts use these two
            self.source.close()

        @property
        def _workers(self) -> list[Any]:
            return self.source.processes

    return ResizableDataLoaderIter


def index_sampler(loader: Any) -> Any:
    """What its iterators draw from, which a subclass may override."""
    return loader._index_sampler


def replace_iterators(make: Callable[[Any, Callable[[], Any]], Iterator[Any]]) -> None:
    """Has every DataLoader get its iterator from `make(loader, make_stock_iterator)`. That is
    below `__iter__`, so a subclass's own `__iter__` still runs."""
    from torch.utils.data import DataLoader

    stock = DataLoader._get_iterator

    @functools.wraps(stock)
    def get_iterator(loader: Any) -> Any:
        return make(loader, lambda: stock(loader))

    DataLoader._get_iterator = get_iterator  # type: ignore[method-assign, assignment]


def has_own_iterator(loader: Any) -> bool:
    from torch.utils.data import DataLoader

    return type(loader)._get_iterator is not DataLoader._get_iterator


def shared_descriptor(storage: Any) -> int:
    """The file descriptor of a storage in shared memory. The storage owns it."""
    return int(storage._share_fd_cpu_()[0])


def new_shared(size: int) -> Any:
    """A storage in shared memory, which has a descriptor."""
    import torch

    return torch.UntypedStorage._new_using_fd_cpu(size)


def stack_with(stack: Callable[[Any], Any]) -> None:
    """Has the default collate function try `stack` on tensors, which may return None."""
    import torch
    from torch.utils.data._utils import collate

    stock = collate.collate_tensor_fn

    def collate_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
        stacked = stack(batch)
        return stock(batch, collate_fn_map=collate_fn_map) if stacked is None else stacked

    if collate.default_collate_fn_map.get(torch.Tensor) is stock:
        collate.default_collate_fn_map[torch.Tensor] = collate_tensors


def set_iterator_maker(loader: Any, make: Callable[[], Any]) -> None:
    """Has this one loader get its iterators from `make`."""
    vars(loader)["_get_iterator"] = make


def may_start_processes() -> bool:
    """A daemonic process, such as one of a `multiprocessing.Pool`, may not."""
    return not _process_config().get("daemon")


def allow_children() -> None:
    """Lets this daemonic process start others."""
    _process_config().pop("daemon", None)


def tensor_version(tensor: Any) -> int:
    """Grows with each change in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def is_ctypes_data(value: object) -> bool:
    """Whether it is a ctypes number or array, as multiprocessing's Value and Array hold."""
    return issubclass(type(value), ctypes._SimpleCData | ctypes.Array)


def start_as_worker(base_seed: int, worker_id: int) -> None:
    """Sets this process's signal handlers, name and seeds as a DataLoader's worker does."""
    import torch
    from torch.utils.data._utils import signal_handling

    signal_handling._set_worker_signal_handlers()  # type: ignore[attr-defined]
    torch.multiprocessing._set_thread_name("pt_data_worker")
    seed_as_worker(base_seed, worker_id)


def seed_as_worker(base_seed: int, worker_id: int) -> None:
    """Seeds the global generators of Python, torch and NumPy as a DataLoader's worker does."""
    import numpy as np
    import torch
    from torch.utils.data._utils import worker

    random.seed(base_seed + worker_id)
    torch.manual_seed(base_seed + worker_id)
    np.random.seed(worker._generate_state(base_seed, worker_id))


def map_fetcher(dataset: Any, batched: bool, collate_fn: Any) -> Callable[[Any], Any]:
    """The function with which a DataLoader turns indices into a batch."""
    from torch.utils.data._utils.fetch import _MapDatasetFetcher

    fetch: Callable[[Any], Any] = _MapDatasetFetcher(dataset, batched, collate_fn, False).fetch
    return fetch


def wrap_exception(worker_id: int) -> Any:
    """The exception being handled, as a worker sends it. It has `exc_msg` and `reraise()`."""
    from torch._utils import ExceptionWrapper

    return ExceptionWrapper(where=f"in DataLoader worker process {worker_id}")
