"""Finds the arguments to hold fixed for loaders that will share a setting but are not tuned."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ddp_bench.base.records.settings import Settings
from ddp_bench.loader.inspection.loaders import Loader
from ddp_bench.loader.safety.describe import describe
from ddp_bench.loader.safety.policy import SafetyPolicy
from ddp_bench.loader.safety.streams import isolated_repeats


def safe_limits(others: Sequence[Loader]) -> tuple[dict[str, Any], str | None]:
    """The arguments that leave only settings which are safe for each loader, and why."""
    specs = [describe(loader, is_users=True) for loader in others]
    checks = [
        SafetyPolicy([spec], partial(isolated_repeats, loader))
        for spec, loader in zip(specs, others, strict=True)
    ]

    def objection(workers: int, persistent: bool = False) -> str | None:
        settings = Settings.of(workers, persistent=persistent)
        return next(filter(None, (check.objection(settings) for check in checks)), None)

    if reason := objection(1):
        return {"num_workers": 0}, reason
    held: dict[str, Any] = {}
    if repeated := objection(2):
        held["num_workers"] = 1
    if frozen := objection(1, persistent=True):
        held["persistent_workers"] = False
    return held, repeated or frozen
