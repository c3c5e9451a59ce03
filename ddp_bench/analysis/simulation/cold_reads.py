"""Detects samples that are slower the first time that they are read."""

from collections.abc import Sequence

from ddp_bench.base.records.profile import Profile


def first_reads_slower(first: Sequence[Profile], again: Sequence[Profile]) -> bool:
    """Whether samples came slower when first read, as from storage with a cache before it."""
    if not (first and again):
        return False
    cold = first[0]
    warm = min(again, key=lambda profile: profile.making_s)
    waited = cold.typical_wait_s - max(profile.typical_wait_s for profile in again)
    return waited > 0.1 * warm.making_s or cold.mean_cpu_s > 2 * warm.mean_cpu_s + 1e-3
