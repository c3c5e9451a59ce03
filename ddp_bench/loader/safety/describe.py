"""Describes one rank's loader, by probing its dataset in a child process."""

from dataclasses import replace

from ddp_bench.base.records.loader_spec import LoaderSpec, RankInfo
from ddp_bench.base.telemetry.usage import this_rank
from ddp_bench.loader.inspection import attributes, loaders, wrappers
from ddp_bench.loader.inspection.loaders import Loader
from ddp_bench.loader.safety.inspection import spec_of
from ddp_bench.loader.safety.probe import probe

_SPEC = "_ddp_bench_spec"  # the attribute in which a copy of a loader keeps its description


def described(loader: Loader, place: RankInfo, spawn: bool) -> tuple[Loader, LoaderSpec]:
    """A copy of the loader that remembers its description, so that the probe runs only once."""
    spec = replace(describe(loader, True, spawn), place=place)
    return loaders.altered(loader, **{_SPEC: spec}), spec


def describe(loader: Loader, is_users: bool, spawn: bool = False) -> LoaderSpec:
    """Describes the loader. It reads a few samples in a child process, and none in this one.

    `is_users` says that the loader's settings are the user's own, and not just our defaults. For
    `spawn`, see `probe`.
    """
    known: LoaderSpec | None = vars(loader).get(_SPEC)
    if known:
        return known
    dataset = loader.dataset
    try:
        samples = len(dataset)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        samples = None
    facts = probe(wrappers.restartable(loader), spawn=spawn)
    return replace(
        spec_of(loader, this_rank(), facts),
        own_settings=loaders.settings_of(loader) if is_users else None,
        batch_size=loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
        epoch_batches=loaders.batches_in(loader),
        samples=samples,
        stale_epoch=attributes.stale_epoch(dataset),
        fixed_settings=wrappers.why_fixed(loader),
        asks_for_spawn=loaders.asks_for_spawn(loader),
    )
