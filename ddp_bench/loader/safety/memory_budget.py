"""Whether a setting fits in each node's memory and /dev/shm."""

from collections import Counter
from collections.abc import Sequence

from ddp_bench.base import units
from ddp_bench.base.records.loader_spec import LoaderSpec
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trace import Trace

DEFAULT_SHARE = 0.5  # a node's loaders may take this share of its free memory, by default
_SAFE_SHARE = 0.8  # and never more than this share of it, or of /dev/shm
# A worker's own memory is taken to be this much, until one has been measured.
_FORKED_BYTES = 40 * 2**20
_SPAWNED_BYTES = 400 * 2**20


class MemoryBudget:
    """Says whether a setting fits in memory and in /dev/shm, on every node.

    It learns the sizes of batches and workers from the runs that it is shown, and how a worker
    grows over an epoch from the dataset probe. `ranks_on_node` is for a caller that has only its
    own rank's spec.
    """

    def __init__(
        self, specs: Sequence[LoaderSpec], max_memory: int | None = None, ranks_on_node: int = 1
    ) -> None:
        ranks = Counter(spec.place.host for spec in specs)
        self._nodes = [(max(ranks_on_node, ranks[spec.place.host]), spec.place) for spec in specs]
        self._max_memory = max_memory
        self._copied = max(spec.facts.copied_bytes for spec in specs)  # by reading, in each worker
        self._cache = max(map(_cache_bytes, specs))  # what the dataset keeps of its samples
        self._forked = specs[0].start_method == "fork"
        # The largest sizes seen so far, in bytes.
        self._batch = 0
        self._shared = 0  # a batch's part in /dev/shm
        self._measured = 0  # a worker's private memory
        self._grown = 0  # what a worker adds to that after a trial

    def learn(self, traces: Sequence[Trace]) -> None:
        """Takes the sizes that a run's ranks measured."""
        for trace in traces:
            worker_bytes = trace.memory.worker_bytes if trace.memory else 0
            self.learn_sizes(trace.batch_bytes, trace.shared_bytes, worker_bytes)

    def learn_sizes(self, batch_bytes: int, shared_bytes: int, worker_bytes: int = 0) -> None:
        """Takes the size of a batch, of its part in /dev/shm, and of a worker's private memory."""
        self._batch = max(self._batch, batch_bytes)
        self._shared = max(self._shared, shared_bytes)
        self._measured = max(self._measured, worker_bytes)

    def learn_growth(self, added_bytes: int) -> None:
        """Takes what a worker adds to its memory after a trial would have ended."""
        self._grown = max(self._grown, added_bytes)

    def lacks(self, settings: Settings) -> str | None:
        """Says why the setting does not fit on some node, with the remedy. None if it fits."""
        if not settings.num_workers:
            return None
        in_flight = settings.queued_batches + 2  # the step's batch, and the one being taken
        worker = self._worker_bytes(settings)
        queue = in_flight * self._batch * (2 if settings.pin_memory else 1)
        for ranks, place in self._nodes:
            shm = ranks * in_flight * self._shared
            if shm > _SAFE_SHARE * place.shm_available:
                return (
                    f"It needs {units.size(shm)} of /dev/shm and room to spare, and "
                    f"{units.size(place.shm_available)} is free. Enlarge it "
                    "(docker run --shm-size), or use a smaller batch."
                )
            memory = ranks * (queue + settings.num_workers * worker)
            if self._max_memory is not None and memory > self._max_memory:
                return (
                    f"It needs about {units.size(memory)} of memory, and max_memory is "
                    f"{units.size(self._max_memory)}."
                )
            if memory > _SAFE_SHARE * place.memory_available:
                return (
                    f"It needs about {units.size(memory)} of memory and room to spare, and "
                    f"{units.size(place.memory_available)} is free. Raise the job's memory "
                    "limit, or use a smaller batch."
                )
        return None

    def _worker_bytes(self, settings: Settings) -> int:
        """The memory that one worker will have taken after several epochs."""
        own = self._measured or _FORKED_BYTES + 2 * self._batch
        if self._grown:
            own = max(own, _FORKED_BYTES + self._grown)
        if not self._forked:
            own = max(own, _SPAWNED_BYTES)
        # Over the epochs, each persistent worker is sent every sample, and keeps it.
        cache = self._cache // (1 if settings.persistent_workers else settings.num_workers)
        return own + self._copied + cache


def _cache_bytes(spec: LoaderSpec) -> int:
    """What a process keeps once it has read every sample. A cache that would outgrow the node
    must have a limit of its own, which a few reads cannot show; the trials measure that one."""
    total = spec.facts.retained_bytes * (0 if spec.stream else spec.samples or 0)
    return total if total < spec.place.memory_available else 0
