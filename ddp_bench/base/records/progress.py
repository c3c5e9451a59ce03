"""Progress reports, which a long command sends to whatever displays them."""

from collections.abc import Callable

from ddp_bench.base.records.base import Record


class Progress(Record):
    """What a command is doing now, and how much longer it expects to take."""

    doing: str
    seconds_left: float | None = None
    notable: bool = False  # worth a line that stays on the screen


Listener = Callable[[Progress], None]
