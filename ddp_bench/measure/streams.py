"""Whether a stream shares its samples out among workers. Runs on a rank."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils.data._utils import worker as torch_worker

from ddp_bench.data import loaders
from ddp_bench.data.digest import digest
from ddp_bench.measure.rank import Rank
from ddp_bench.process.heartbeat import Phase
from ddp_bench.schema.case import Case
from ddp_bench.schema.settings import Settings

_SAMPLES = 8  # from each of two workers
_REMEDY = "Split it in __iter__ by torch.utils.data.get_worker_info()."


class _Telltale:
    """Stands in for a worker's info, and leaves a mark when asked for the number of workers."""

    def __init__(self, mark: Path, start: Callable[[int], None] | None) -> None:
        self._mark, self._start = mark, start

    def __call__(self, worker: int) -> None:
        info, mark = torch_worker._worker_info, self._mark

        class Watched:
            def __getattr__(self, name: str) -> Any:
                if name == "num_workers":
                    mark.touch()
                return getattr(info, name)

        torch_worker._worker_info = Watched()  # type: ignore[assignment]
        if self._start:
            self._start(worker)


def repeats(rank: Rank, case: Case) -> str | None:
    """Why several workers would each give the whole stream, if they would. Shuffling and
    augmentation hide repeats, but no stream can split itself without knowing into how many."""
    loader = loaders.with_settings(rank.loader(case), Settings.of(2, prefetch=1))
    mark = rank.scratch / f"asked-{os.getpid()}"
    mark.unlink(missing_ok=True)
    loader = loaders.altered(
        loaders.with_index_sampler(
            loader, [None if loader.batch_sampler is None else [None]] * 2 * _SAMPLES
        ),
        collate_fn=_tagged,
        worker_init_fn=_Telltale(mark, loader.worker_init_fn),
    )
    seen: tuple[list[object], list[object]] = [], []
    for worker, mark_of_sample in itertools.islice(loader, 2 * _SAMPLES):
        rank.heartbeat.tick(Phase.LOADING)
        seen[worker].append(mark_of_sample)
    if not all(seen):
        return None  # one worker has it all, which is slow but right
    if len(set(seen[0])) == _SAMPLES and seen[0] == seen[1]:
        return f"Every worker gives the same samples, so the epoch would repeat them. {_REMEDY}"
    if not mark.exists():
        return f"The stream is not sharded by worker, so each would give all of it. {_REMEDY}"
    return None


def _tagged(samples: Any) -> tuple[int, object]:
    info = torch_worker.get_worker_info()
    return info.id if info else 0, digest(samples)
