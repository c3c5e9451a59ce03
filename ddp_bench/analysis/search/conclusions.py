"""What a run's trials add up to: recommendations, scaling and strategies."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from ddp_bench.analysis.search.pick import choose, recommendation, rule_workers
from ddp_bench.base.records.case import PipelineName, Variant
from ddp_bench.base.records.run import Run, Scaling, ScalingPoint, Strategy
from ddp_bench.base.records.trial import Trial

_SCALES = 0.5  # of the ideal gain from more GPUs
_REFERENCE_BATCH = 256


def conclude(run: Run) -> Run:
    """The run with its recommendations, scaling and strategies worked out from its trials. A
    tune's recommendations are its search's own, so they are kept."""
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
            per_node = -(-key[1] // max(1, len(run.nodes)))
            rule = rule_workers(run.machine.cores, per_node)
            recommendations.append(recommendation(pick, trials, rule))
        if pick and pick.samples_per_s:
            picks[key] = pick
            pipeline_picks[pick.variant.pipeline] = pick
            compared += [
                trial
                for variant, own in by_variant.items()
                if variant.asked().keys() - {"pipeline"} and variant.pipeline in pipeline_picks
                for trial in own
                if trial.settings == pipeline_picks[variant.pipeline].settings
            ]
    found = {
        "recommendations": tuple(recommendations),
        "scaling": _scaling(list(picks.values())),
        "strategies": _strategies(run, compared, picks),
    }
    return run.model_copy(update=found)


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
    """`compared` has each variant's trial at the recommended settings."""
    shown = {
        (trial.dataset, trial.world_size, trial.variant): trial
        for trial in compared
        if trial.status == "ok" and trial.samples_per_s
    }
    found = []
    for (dataset, ranks, variant), trial in shown.items():
        alone = shown.get((dataset, 1, variant))
        speedup = _rate(trial) / _rate(alone) if alone else None
        total = trial.batch_size and trial.batch_size * ranks * (variant.accumulation or 1)
        base_rate = run.options.get("learning_rate")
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
                global_batch_size=total,
                learning_rate=base_rate * total / _REFERENCE_BATCH if base_rate and total else None,
            )
        )
    return tuple(found)
