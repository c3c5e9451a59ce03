"""What `ddp-bench run` knows of the ranks that are under another `run`. See `in_rank.relay`."""

import pickle
from collections.abc import Iterator
from pathlib import Path

from ddp_bench.base.suppression import suppress
from ddp_bench.job.in_rank.messages import NOTES_FILE, WHOLE_FILE, LoaderNote, RankNote, run_id


class OtherNodes:
    """Reads the notes that rank 0 has gathered from all ranks, and has left in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._run = run_id(folder)
        self._notes: dict[int, RankNote] = {}  # of this node's ranks too
        self._unreadable: set[int] = set()

    @property
    def whole_is_at(self) -> str | None:
        """Where the job's figures are, if another `run` gathers them."""
        with suppress(FileNotFoundError):
            return (self._folder / WHOLE_FILE).read_text()
        return None

    def news(self) -> Iterator[tuple[int, str, dict[str, LoaderNote]]]:
        """Yields the rank, the process and the loaders of each note that has changed."""
        path = self._folder / NOTES_FILE
        before = self._notes
        if not path.exists():
            return
        taken = path.replace(path.with_suffix(".taken"))  # rank 0 may write the next at any time
        self._notes = pickle.loads(taken.read_bytes())
        taken.unlink()
        for rank, note in self._notes.items():
            if note.run != self._run and note != before.get(rank):
                try:
                    loaders = pickle.loads(note.loaders)
                except Exception:  # that node has another version of ddp-bench
                    self._unreadable.add(rank)
                else:
                    yield rank, note.process, loaders

    def unseen(self, world_size: int) -> set[int]:
        """The ranks that are not known to be under any `run`."""
        return set(range(world_size)) - (self._notes.keys() - self._unreadable)

    def lost(self) -> set[int]:
        """The ranks on other nodes that did not send their last figures."""
        return {
            rank
            for rank, note in self._notes.items()
            if note.run != self._run and not (note.is_last or note.at_epoch_end)
        }
