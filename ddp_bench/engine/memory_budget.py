"""Whether a setting fits in each node's memory and /dev/shm."""

from collections import Counter
from collections.abc import Sequence

from ddp_bench import units
from ddp_bench.schema.loader_spec import LoaderSpec
from ddp_bench.schema.settings import Settings
from ddp_bench.schema.trace import Trace

_SAFE_SHARE = 0.8  # of what is free
_FORKED_BYTES = 40 * 2**20  # a worker's own memory, until one has been weighed
_SPAWNED_BYTES = 400 * 2**20


class MemoryBudget:
    """Learns the sizes of batches and workers from the runs that it is shown."""

    def __init__(self, specs: Sequence[LoaderSpec], max_memory: int | None = None) -> None:
        ranks = Counter(pipeline.place.host for pipeline in specs)
        self._nodes = [(ranks[one.place.host], one.place) for one in specs]
        self._max_memory = max_memory
        self._objects = max(one.facts.copied_bytes for one in specs)
        self._forked = specs[0].start_method == "fork"
        self._batch = self._shared = self._weighed = 0

    def learn(self, traces: Sequence[Trace]) -> None:
        for trace in traces:
            self._batch = max(self._batch, trace.batch_bytes)
            self._shared = max(self._shared, trace.shared_bytes)
            self._weighed = max(self._weighed, trace.memory.worker_bytes if trace.memory else 0)

    def lacks(self, settings: Settings) -> str | None:
        """Why the setting does not fit on some node, and the remedy."""
        if not settings.num_workers:
            return None
        in_flight = settings.queued_batches + 2  # the step's batch, and the one being taken
        own = self._weighed or _FORKED_BYTES + 2 * self._batch
        # Reading Python objects writes their reference counts, so a worker ends up with a copy.
        worker = max(own, 0 if self._forked else _SPAWNED_BYTES) + self._objects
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
