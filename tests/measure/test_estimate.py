"""Made-up traces whose true rate is known."""

import numpy as np
import pytest

from ddp_bench.measure.estimate import estimate
from ddp_bench.measure.summary import summarize
from ddp_bench.schema.loader_spec import LoaderSpec, RankInfo
from ddp_bench.schema.settings import Settings
from ddp_bench.schema.trace import BATCH_RECORD, Trace
from ddp_bench.schema.trial import Trial
from ddp_bench.stats import Scatter, interval

PIPELINE = LoaderSpec(
    RankInfo("here", 0, frozenset({0}), 1, 0, 0),
    None,
    10,
    None,
    None,
    False,
    "fork",
    False,
    False,
)


def trace(workers, batches, making_s, step_s, start_s=0.0, first_late_s=0.0):
    """Each worker makes a batch in `making_s`; worker 0 starts `first_late_s` after the rest."""
    made = np.zeros(batches, BATCH_RECORD)
    made["batch"], made["worker"] = range(batches), np.arange(batches) % workers
    late = first_late_s * (made["worker"] == 0)
    made["start_s"] = start_s + late + made["batch"] // workers * making_s
    made["end_s"] = made["start_s"] + making_s
    arrived, stepped = [], [0.0]
    for ready in made["end_s"]:
        arrived.append(max(ready, stepped[-1]))
        stepped.append(arrived[-1] + step_s)
    times = np.array(arrived), np.array(stepped[1:]), stepped[-1]
    more = {
        "samples": 10 * batches,
        "made": made,
        "host_s": 1.0,
        "busy_s": np.full(batches, step_s),
    }
    return Trace(0.0, *times, 0.0, 0.0, 0, **more)


@pytest.mark.parametrize(("making_s", "step_s"), [(0.4, 0.01), (0.02, 0.05)])
def test_three_bursts_give_the_whole_epochs_time(making_s, step_s):
    cut, whole = (trace(4, batches, making_s, step_s, start_s=2.0) for batches in (12, 400))
    seen = estimate([cut], [PIPELINE], 4, whole=False, length=400)
    assert (seen.epoch_samples, seen.epoch_s) == pytest.approx((4000, whole.ended_s))
    assert seen.busy_s == pytest.approx(400 * step_s)
    assert seen.wait_s[0] == pytest.approx(whole.ended_s - 400 * step_s)


def test_batches_made_before_the_window_are_not_credited_to_it():
    cut = trace(4, 16, 1.0, 0.001)
    arrived = np.maximum(cut.arrived_s, 2.5)  # the training process came late to a full queue
    cut = Trace(**{**vars(cut), "arrived_s": arrived, "stepped_s": arrived + 0.001})
    assert estimate([cut], [PIPELINE], 4, False, 400).steady_batch_s == pytest.approx(0.25)


def test_the_slowest_rank_sets_the_rate_of_all():
    ranks = [trace(1, 10, 0.1, 0.0), trace(1, 10, 0.2, 0.0)]
    assert estimate(ranks, [PIPELINE] * 2, 1, True, 10).samples_per_s == pytest.approx(200 / 2.0)


def test_samples_and_time_are_added_up_not_rates():
    seen = [estimate([trace(1, 10, s, 0.0)], [PIPELINE], 1, True, 10) for s in (0.1, 0.3)]
    blank = Trial(dataset="x", world_size=1, batch_size=10, step="none", settings=Settings.of(1))
    assert summarize(blank, seen).samples_per_s == pytest.approx(200 / 4.0)
    assert summarize(blank, seen[:1]).interval is None


def test_the_interval_holds_the_truth_95_times_in_100():
    random, held = np.random.default_rng(0), 0
    for _ in range(2000):
        own, *others = random.lognormal(0, 0.06, (5, 2)).tolist()
        low, high = interval(np.mean(own), own, Scatter.pooled(others))
        held += low <= 1 <= high
    assert 0.935 < held / 2000 < 0.975
