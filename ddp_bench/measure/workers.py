"""The worker processes of a timed run: watching them, and ending them."""

from collections.abc import Callable
from typing import Any

from ddp_bench import _compat
from ddp_bench.data.loaders import Loader

_POLL_S = 0.05


class TrialWorkers:
    """Follows the iterators that our copy of a loader makes.

    With a `guard` we are in the user's own process, which no worker's death or hang may end.
    """

    def __init__(self, loader: Loader, guard: Callable[[], None] | None) -> None:
        self._loader, self._guard, self._iterators = loader, guard, list[Any]()
        _compat.on_new_iterator(loader, self._adopt)

    @property
    def pids(self) -> list[int]:
        workers = (_compat.worker_processes(iterator) for iterator in self._iterators[-1:])
        return [worker.pid for group in workers for worker in group if worker.pid]

    def stop(self, grace_s: float) -> None:
        """A worker that is killed keeps any lock that it holds, so each is given `grace_s` to
        finish its batch."""
        while self._iterators:
            _compat.stop_iterator(self._iterators.pop(), grace_s)
        vars(self._loader).clear()  # it and its iterators refer to each other

    def _adopt(self, iterator: Any) -> None:
        self._iterators.append(iterator)
        if self._guard and _compat.worker_processes(iterator):
            _compat.ignore_worker_deaths(iterator)
            _compat.poll_while_waiting(iterator, self._guard, _POLL_S)
