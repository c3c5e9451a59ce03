"""What a run's trials add up to: recommendations, scaling and strategies."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from ddp_bench.schema.run import Run, Scaling, ScalingPoint, Strategy
from ddp_bench.schema.trial import Trial
from ddp_bench.search.pick import choose, recommendation, rule_workers

_SCALES = 0.5  # of the ideal gain from more GPUs
_REFERENCE_BATCH = 256


def conclude(run: Run) -> Run:
    """A tune's recommendations are its search's own, so they are kept."""
    cases: dict[tuple[str, int], dict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for trial in run.trials:
        cases[trial.dataset, trial.world_size][str(trial.variant)].append(trial)
    kept = {(one.dataset, one.world_size): one for one in run.recommendations}
    recommendations, picks = [], {}
    for key, by_variant in cases.items():
        trials = next((group for group in by_variant.values() if choose(group)), [])
        pick = choose(trials)
        if run.command == "tune" and key in kept:
            pick = next((one for one in trials if one.settings == kept[key].settings), None)
            recommendations.append(kept[key])
        elif pick and run.command == "sweep":
            per_node = -(-key[1] // max(1, len(run.nodes)))
            rule = rule_workers(run.machine.cores, per_node)
            recommendations.append(recommendation(pick, trials, rule))
        if pick and pick.samples_per_s:
            picks[key] = pick
    found = {
        "recommendations": tuple(recommendations),
        "scaling": _scaling(list(picks.values())),
        "strategies": _strategies(run, picks),
    }
    return run.model_copy(update=found)


def _rate(trial: Trial) -> float:
    return trial.samples_per_s or 0.0


def _scaling(picks: Sequence[Trial]) -> tuple[Scaling, ...]:
    found = []
    for dataset in dict.fromkeys(one.dataset for one in picks):
        own = sorted((one for one in picks if one.dataset == dataset), key=lambda t: t.world_size)
        points = tuple(
            ScalingPoint(
                world_size=one.world_size,
                samples_per_s=_rate(one),
                speedup=(speedup := _rate(one) / _rate(own[0])),
                efficiency=speedup * own[0].world_size / one.world_size,
            )
            for one in own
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


def _strategies(run: Run, picks: dict[tuple[str, int], Trial]) -> tuple[Strategy, ...]:
    shown = {
        (one.dataset, one.world_size, one.variant): one
        for one in run.trials
        if one.variant.asked() and one.status == "ok" and one.samples_per_s
        if (pick := picks.get((one.dataset, one.world_size))) and one.settings == pick.settings
    }
    found = []
    for (dataset, ranks, variant), one in shown.items():
        alone = shown.get((dataset, 1, variant))
        speedup = _rate(one) / _rate(alone) if alone else None
        total = one.batch_size and one.batch_size * ranks * (variant.accumulation or 1)
        base_rate = run.options.get("learning_rate")
        found.append(
            Strategy(
                dataset=dataset,
                world_size=ranks,
                step=one.step,
                variant=variant,
                samples_per_s=_rate(one),
                interval=one.interval,
                relative=_rate(one) / _rate(picks[dataset, ranks]),
                speedup=speedup,
                efficiency=speedup and speedup / ranks,
                all_reduce_s=one.all_reduce_s,
                peak_memory_bytes=one.peak_memory_bytes,
                gpu_memory_bytes=one.gpu_memory_bytes,
                global_batch_size=total,
                learning_rate=base_rate * total / _REFERENCE_BATCH if base_rate and total else None,
            )
        )
    return tuple(found)
