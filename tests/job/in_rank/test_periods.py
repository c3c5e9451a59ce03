"""The costs that are read from the periods of a running job."""

import numpy as np
import pytest

from ddp_bench.base.records.trace import BATCH_RECORD
from ddp_bench.job.in_rank.periods import Period, SettingsValues, profile_of_periods

WORKERS, START_S, BATCH_S = 2, 0.5, 0.05


def epoch(number, batches):
    """The first batches of an epoch, whose workers each wait `START_S` on their first read."""
    began, places = 10.0 * number, np.arange(batches)
    arrived_s = START_S + BATCH_S * (1 + places // WORKERS)
    records = np.zeros(batches, BATCH_RECORD)
    records["batch"], records["worker"], records["cores"] = places, places % WORKERS, 8
    records["end_s"] = began + arrived_s
    records["start_s"] = np.where(places < WORKERS, began, records["end_s"] - BATCH_S)
    nothing = np.zeros(batches)
    return Period(
        values=SettingsValues(WORKERS, 2, False, False),
        began=began,
        ended=began + arrived_s[-1],
        first_batch=40 * number,
        samples=batches,
        wait_s=arrived_s[-1],
        step_s=0.0,
        started_s=0.0,
        ends_epoch=batches == 40,
        step_cpu_s=0.0,
        receive_cpu_s=0.0,
        fetch_batches=1,
        epoch_batches=40,
        batch_bytes=1,
        trains=True,
        arrived_s=arrived_s,
        stepped_s=arrived_s,
        pauses_s=nothing,
        queued_s=nothing,
        was_ready=nothing.astype(bool),
        records=records,
    )


def test_a_rank_that_has_just_begun_an_epoch_is_not_taken_for_a_slow_one():
    profile = profile_of_periods([[epoch(0, 40), epoch(1, 1)], [epoch(0, 40)]])
    assert profile.making_s == pytest.approx(BATCH_S)
    assert profile.boot_wait_s == pytest.approx(START_S)


def test_first_batches_are_used_where_there_are_no_others():
    assert profile_of_periods([[epoch(0, WORKERS)]]).making_s == pytest.approx(START_S + BATCH_S)
