"""A watched loader's own settings. A rank that is only watched just sends them on, so it is spared
pydantic, whose import would be half of what watching adds to the job's start."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, cast

if TYPE_CHECKING:
    from ddp_bench.schema.settings import Settings
    from ddp_bench.training.hook import Loader


class _ToSend(NamedTuple):
    workers: int
    prefetch: int | None
    persistent: bool
    pin: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, tuple(self)


def settings_to_send(loader: Loader) -> Settings:
    """It can be compared and pickled, and it unpickles as `Settings`."""
    flags = bool(loader.persistent_workers), bool(loader.pin_memory)
    return cast("Settings", _ToSend(int(loader.num_workers), loader.prefetch_factor, *flags))


def _received(*values: Any) -> Settings:
    from ddp_bench.schema.settings import Settings

    return Settings.of(*values)
