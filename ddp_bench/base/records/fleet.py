"""The watched jobs in a folder of runs, ranked by the time that they lost waiting for data."""

from ddp_bench.base.records.base import Record


class JobWaste(Record):
    """One watched run, or the sum of all runs that have one name."""

    name: str  # Slurm's name for the job, or else its script's
    run_dir: str  # of a sum: that of the run which lost most, like its cause and remedy
    runs: int = 1
    ranks: int
    on_gpus: bool
    rank_hours: float
    lost_rank_hours: float
    cause: str | None  # why it waited; None if it has no diagnosis
    remedy: str | None
    remarks: tuple[str, ...] = ()  # such as "unfinished"

    @property
    def wait(self) -> float:
        return self.lost_rank_hours / self.rank_hours if self.rank_hours else 0.0


class LeftOut(Record):
    """A stored run that is not in the ranking."""

    run_dir: str
    reason: str


class Fleet(Record):
    """The document that `report FOLDER --json` prints."""

    format: int = 1
    folder: str
    jobs: tuple[JobWaste, ...]  # one for each run, the most wasteful first
    left_out: tuple[LeftOut, ...] = ()
