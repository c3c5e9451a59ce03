"""One pipeline at one setting, as `compare` and the pytest fixture run it."""

from ddp_bench.base import units
from ddp_bench.base.records.case import Case, StepSpec
from ddp_bench.base.records.comparison import Reading
from ddp_bench.base.records.options import Options
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Observation
from ddp_bench.trials.engine.cases import step_spec

_BATCH_SIZE = 32  # for a dataset that comes without a loader


def case_of(dataset: str, ranks: int, options: Options) -> Case:
    """The case to measure. It has no step unless one is named, as a step can hide a slow loader."""
    named = (
        options.model or options.step or options.step_time or options.emulate or options.step_cpu
    )
    shared = (options.global_batch_size or 0) // ranks
    return Case(
        dataset=dataset,
        world_size=ranks,
        batch_size=shared or next(iter(options.batch_size), _BATCH_SIZE),
        step=step_spec(options) if named else StepSpec(),
    )


def case_name(dataset: str, ranks: int, step: str, *more: object) -> str:
    """Names a case for the report, as in "data.py:loader, 2 ranks"."""
    parts = dataset, units.count(ranks, "rank"), "" if step == "none" else step, *map(str, more)
    return ", ".join(filter(None, parts))


def settings_for(options: Options, own: Settings | None) -> Settings:
    """The settings that were given, and otherwise the loader's own, or PyTorch's defaults."""
    own = own or Settings()
    return Settings.of(
        next(iter(options.num_workers), own.num_workers),
        next(iter(options.prefetch_factor), own.prefetch_factor),
        next(iter(options.persistent_workers), own.persistent_workers),
        next(iter(options.pin_memory), own.pin_memory),
    )


def reading_of(observation: Observation) -> Reading:
    return Reading(
        samples_per_s=observation.samples_per_s,
        cpu_s_per_sample=observation.cpu_s / observation.samples or None,
        peak_memory_bytes=observation.pss_bytes,
    )
