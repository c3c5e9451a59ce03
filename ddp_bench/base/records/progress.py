"""What a long command tells whoever is watching."""

from collections.abc import Callable

from ddp_bench.base.records.base import Record


class Progress(Record):
    doing: str
    seconds_left: float | None = None
    notable: bool = False  # worth a line that stays on the screen


Listener = Callable[[Progress], None]
