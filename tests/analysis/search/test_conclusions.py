from ddp_bench.analysis.search.conclusions import conclude
from ddp_bench.base.records.case import Variant
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Trial
from tests.results.reports.made_runs import EMPTY


def test_each_strategy_is_shown_at_its_own_pipelines_settings():
    rows = [
        ("pillow", 1, 2, 50), ("pillow", 1, 4, 100), ("pillow", 4, 4, 110),
        ("tensor", 1, 2, 200), ("tensor", 1, 4, 190), ("tensor", 4, 2, 220),
    ]  # fmt: skip
    trials = tuple(
        Trial(
            dataset="photos",
            world_size=1,
            batch_size=8,
            step="resnet50",
            variant=Variant(pipeline=pipeline, accumulation=accumulation),
            settings=Settings.of(workers),
            samples_per_s=rate,
        )
        for pipeline, accumulation, workers, rate in rows
    )
    run = conclude(EMPTY.model_copy(update={"trials": trials}))
    assert [(pick.settings.num_workers, pick.samples_per_s) for pick in run.recommendations] == [
        (4, 100)
    ]
    assert [row.relative for row in run.strategies] == [1.0, 1.1, 2.0, 2.2]
