"""The timed loop, and the samples that a run reads."""

import itertools

import pytest
from torch.utils.data import DataLoader

from ddp_bench.base.process.heartbeat import Heartbeat
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trace import Window
from ddp_bench.trials.measure.cursor import Cursor
from ddp_bench.trials.measure.loop import TimedLoop
from ddp_bench.trials.steps.device_time import covered_s
from ddp_bench.trials.steps.grouped import GroupedStep
from ddp_bench.trials.steps.step import Step


class Noting(Step):
    def __init__(self):
        self.calls = []

    def __call__(self, batch):
        self.calls.append(batch)

    def drain(self):
        self.calls.append("drain")

    def open_window(self):
        self.calls.append("open")


def test_the_device_is_waited_for_only_at_the_edges_of_the_steady_part():
    step, batches = Noting(), itertools.count()
    trace = TimedLoop(step, Heartbeat(), Window(Settings(), 5, lead=2)).run(batches)
    assert step.calls == [0, 1, "drain", "open", 2, 3, 4, "drain", "drain"]
    assert (trace.cut_short, len(trace.arrived_s), next(batches)) == (True, 5, 5)


def test_a_whole_epoch_is_read_to_its_end_and_memory_before_that():
    window, batches = Window(Settings(), 3, whole=True, sample_memory_at=3), iter(range(3))
    trace = TimedLoop(Step(), Heartbeat(), window).run(batches, batches.__length_hint__)
    assert (trace.cut_short, trace.memory) == (False, 0)


def test_a_grouped_step_fetches_its_whole_group_first():
    step = Noting()

    def batches():
        for batch in range(5):
            step.calls.append("fetch")
            yield batch

    TimedLoop(GroupedStep(step, 3), Heartbeat(), Window(Settings(), 9)).run(batches())
    assert step.calls == [*["fetch"] * 3, 0, 1, 2, "fetch", "fetch", 3, 4, "drain"]


@pytest.mark.parametrize("sampler", [None, sorted(range(4000), key=lambda index: index * 7 % 4000)])
def test_an_unshuffled_epoch_is_read_from_all_along_it_and_no_batch_twice(sampler):
    loader = DataLoader(range(4000), batch_size=10, sampler=sampler)
    places = {tuple(batch): place for place, batch in enumerate(loader.batch_sampler)}
    cursor, read = Cursor(loader), []
    for position in range(0, 400, 8):
        cursor.seek(position)
        run = [places[tuple(batch)] for _, batch in itertools.islice(cursor.deal(8), 8)]
        assert sorted(place // 100 for place in run) == [0, 0, 1, 1, 2, 2, 3, 3]
        read += run
    assert sorted(read) == list(range(400))


def test_kernels_that_overlap_count_once():
    assert covered_s([(5, 6), (0, 2), (1, 3), (1.5, 2)]) == 4
