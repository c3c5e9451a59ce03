"""What a run's trials add up to: recommendations, scaling and strategies."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from ddp_bench.analysis.search.pick import choose, recommendation, rule_workers
from ddp_bench.base.records.case import PipelineName, Variant
from ddp_bench.base.records.run import Run, Scaling, ScalingPoint, Strategy
from ddp_bench.base.records.trial import Trial

_SCALES = 0.5  # a job still scales while more GPUs give this share of their ideal gain
_REFERENCE_BATCH = 256  # the batch size that the user's learning rate is meant for


def conclude(run: Run) -> Run:
    """Works out the run's recommendations, scaling and strategies from its trials.

    A case is a dataset on a number of ranks, and each case gets one recommendation. Those of a
    `tune` come from its search, so they are kept.
    """
    cases: dict[tuple[str, int], dict[Variant, list[Trial]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for trial in run.trials:
        cases[trial.dataset, trial.world_size][trial.variant].append(trial)
    kept = {(found.dataset, found.world_size): found for found in run.recommendations}
    recommendations = []
    picks = {}
    compared = []
    for key, by_variant in cases.items():
        pipeline_picks = _pipeline_picks(by_variant.values())
        pick = next(iter(pipeline_picks.values()), None)
        trials = by_variant[pick.variant] if pick else []
        if run.command == "tune" and key in kept:
            pick = next((trial for trial in trials if trial.settings == kept[key].settings), None)
            recommendations.append(kept[key])
        elif pick and run.command == "sweep":
            per_node = math.ceil(key[1] / max(1, len(run.nodes)))
            rule = rule_workers(run.machine.cores, per_node)
            recommendations.append(recommendation(pick, trials, rule))
        if pick and pick.samples_per_s:
            picks[key] = pick
            pipeline_picks[pick.variant.pipeline] = pick
            compared += _strategy_trials(by_variant, pipeline_picks)
    found = {
        "recommendations": tuple(recommendations),
        "scaling": _scaling(list(picks.values())),
        "strategies": _strategies(run, compared, picks),
    }
    return run.model_copy(update=found)


def _strategy_trials(
    by_variant: dict[Variant, list[Trial]], pipeline_picks: dict[PipelineName | None, Trial]
) -> list[Trial]:
    """For each variant of the step, its trial at the settings that were picked for its pipeline."""
    found = []
    for variant, trials in by_variant.items():
        varies_the_step = bool(variant.asked().keys() - {"pipeline"})
        pick = pipeline_picks.get(variant.pipeline)
        if varies_the_step and pick:
            found += [trial for trial in trials if trial.settings == pick.settings]
    return found


def _pipeline_picks(by_variant: Iterable[list[Trial]]) -> dict[PipelineName | None, Trial]:
    """For each pipeline, the pick of its first variant that worked."""
    picks: dict[PipelineName | None, Trial] = {}
    for trials in by_variant:
        if trials[0].variant.pipeline not in picks and (pick := choose(trials)):
            picks[pick.variant.pipeline] = pick
    return picks


def _rate(trial: Trial) -> float:
    return trial.samples_per_s or 0.0


def _scaling(picks: Sequence[Trial]) -> tuple[Scaling, ...]:
    """For each dataset, how its rate grows with the ranks, and where it stops growing."""
    found = []
    for dataset in dict.fromkeys(trial.dataset for trial in picks):
        own = sorted(
            (trial for trial in picks if trial.dataset == dataset), key=lambda t: t.world_size
        )
        points = tuple(
            ScalingPoint(
                world_size=trial.world_size,
                samples_per_s=_rate(trial),
                speedup=(speedup := _rate(trial) / _rate(own[0])),
                efficiency=speedup * own[0].world_size / trial.world_size,
            )
            for trial in own
        )
        stalled = [
            (few, many)
            for few, many in pairwise(own)
            if _rate(many) / _rate(few) - 1 < _SCALES * (many.world_size / few.world_size - 1)
        ]
        if len(own) > 1:
            found.append(
                Scaling(
                    dataset=dataset,
                    points=points,
                    stops_after=stalled[0][0].world_size if stalled else None,
                    loader_bound=bool(stalled) and stalled[0][1].bottleneck not in ("step", None),
                )
            )
    return tuple(found)


def _strategies(
    run: Run, compared: Sequence[Trial], picks: dict[tuple[str, int], Trial]
) -> tuple[Strategy, ...]:
    """Compares the variants of the step. `compared` has each one's trial at the picked settings."""
    shown = {
        (trial.dataset, trial.world_size, trial.variant): trial
        for trial in compared
        if trial.status == "ok" and trial.samples_per_s
    }
    found = []
    for (dataset, ranks, variant), trial in shown.items():
        alone = shown.get((dataset, 1, variant))
        speedup = _rate(trial) / _rate(alone) if alone else None
        global_batch = trial.batch_size and trial.batch_size * ranks * (variant.accumulation or 1)
        learning_rate = None
        if global_batch and (given := run.options.get("learning_rate")):
            learning_rate = given * global_batch / _REFERENCE_BATCH
        found.append(
            Strategy(
                dataset=dataset,
                world_size=ranks,
                step=trial.step,
                variant=variant,
                samples_per_s=_rate(trial),
                interval=trial.interval,
                relative=_rate(trial) / _rate(picks[dataset, ranks]),
                speedup=speedup,
                efficiency=speedup and speedup / ranks,
                all_reduce_s=trial.all_reduce_s,
                peak_memory_bytes=trial.peak_memory_bytes,
                gpu_memory_bytes=trial.gpu_memory_bytes,
                global_batch_size=global_batch,
                learning_rate=learning_rate,
            )
        )
    return tuple(found)
