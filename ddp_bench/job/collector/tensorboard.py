"""Writes a watched job's figures for TensorBoard, from outside the job."""

from collections.abc import Sequence
from pathlib import Path

from ddp_bench.job.collector.loader_record import LoaderRecord
from ddp_bench.job.in_rank.periods import metrics_of


class TensorBoardLog:
    """Writes the job's figures to a TensorBoard folder.

    TensorBoard's step is the number of the loader's batch. The first training loader has the names
    of `metrics()`.
    """

    def __init__(self, folder: Path) -> None:
        from tensorboard.summary import Writer

        self._writer = Writer(str(folder))
        self._written: dict[str, int] = {}  # by loader: the latest step
        self._main: str | None = None

    def write(self, records: Sequence[LoaderRecord]) -> None:
        """Writes the latest figures of each loader that has advanced since the last call."""
        for record in records:
            periods = list(record.latest.values())
            step = max(period.first_batch + period.batches for period in periods)
            if step <= self._written.get(record.name, 0):
                continue
            self._written[record.name] = step
            if self._main is None and record.trains:
                self._main = record.name
            workers = record.current.settings.num_workers
            figures = metrics_of([period.sums for period in periods], workers)
            for name, value in figures.items():
                own = name if record.name == self._main else name.replace("/", f" {record.label}/")
                self._writer.add_scalar(own, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
