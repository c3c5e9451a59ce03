"""The four DataLoader arguments that are tuned."""

from collections.abc import Mapping
from typing import Any

from ddp_bench.base.records.base import Record

TUNABLE = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")


class Settings(Record):
    """The four DataLoader arguments that we tune. The defaults are PyTorch's.

    They are always valid as `DataLoader(dataset, **settings)`.
    """

    num_workers: int = 0
    pin_memory: bool = False
    persistent_workers: bool = False
    prefetch_factor: int | None = None

    @classmethod
    def of(
        cls, workers: int, prefetch: int | None = None, persistent: bool = False, pin: bool = False
    ) -> "Settings":
        """The valid form of a combination: what means nothing without workers is dropped."""
        return cls(
            num_workers=workers,
            pin_memory=pin,
            persistent_workers=persistent and workers > 0,
            prefetch_factor=(prefetch or 2) if workers else None,
        )

    @property
    def queued_batches(self) -> int:
        """How far ahead of the step the loader works."""
        return self.num_workers * (self.prefetch_factor or 0)

    @property
    def cost(self) -> tuple[int, int, bool, bool]:
        """Sorts the cheapest first: fewest workers, then least memory."""
        return self.num_workers, self.queued_batches, self.persistent_workers, self.pin_memory

    def fits_within(self, other: "Settings") -> bool:
        """Whether it has no more workers than `other`, and no longer a queue."""
        return self.num_workers <= other.num_workers and self.queued_batches <= other.queued_batches

    def keys(self) -> tuple[str, ...]:
        """With `__getitem__`, this lets `**settings` unpack the four arguments."""
        return TUNABLE

    def __getitem__(self, name: str) -> Any:
        return self.__dict__[name]

    def __str__(self) -> str:
        """As arguments to paste, leaving out what PyTorch would assume."""
        given = {"num_workers": self.num_workers, **self.model_dump(exclude_defaults=True)}
        return ", ".join(f"{name}={value}" for name, value in given.items())


def with_fixed(settings: Settings, fixed: Mapping[str, Any]) -> Settings:
    """The settings with the fixed arguments put in, and with a worker where those need one."""
    values = {**settings, **fixed}
    needs_workers = fixed.get("prefetch_factor") or fixed.get("persistent_workers")
    if needs_workers and "num_workers" not in fixed:
        values["num_workers"] = max(values["num_workers"], 1)
    return Settings.of(
        values["num_workers"],
        values["prefetch_factor"],
        values["persistent_workers"],
        values["pin_memory"],
    )
