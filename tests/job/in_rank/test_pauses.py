import numpy as np
import pytest

from ddp_bench.job.in_rank.pauses import PauseFinder


def paused(steps_s, interrupted=()):
    finder, flags = PauseFinder(), np.isin(np.arange(len(steps_s)), interrupted)
    return np.flatnonzero(finder.find(np.array(steps_s), flags)).tolist(), finder


def test_compiling_and_a_checkpoint_are_pauses():
    assert paused([30.0, 0.01, 0.01, 0.01])[0] == [0]
    assert paused([0.01] * 30 + [0.5] + [0.01] * 30)[0] == [30]


def test_a_pause_leaves_a_usual_step():
    pauses_s = PauseFinder().find(np.array([0.02] * 9 + [1.0]), np.zeros(10, bool))
    assert pauses_s.sum() == pytest.approx(0.98)


def test_an_accumulation_window_is_a_step():
    found, finder = paused(([1e-5] * 31 + [0.5]) * 4 + [1e-5] * 31 + [5.0])
    assert (found, finder.fetch_batches) == ([159], 32)


def test_a_device_sync_every_few_steps_is_a_step():
    assert paused(([0.003] * 11 + [0.3]) * 5)[0] == []


def test_a_short_validation_is_a_pause_however_often_it_comes():
    assert paused(([0.02] * 4 + [0.05]) * 4, interrupted=[4, 9, 14, 19])[0] == [4, 9, 14, 19]


def test_two_loaders_that_are_read_together_do_not_pause_each_other():
    assert paused([0.02] * 19 + [0.03], interrupted=range(20))[0] == []


def test_a_step_that_becomes_slower_for_good_is_a_step():
    _, finder = paused([0.01] * 500)
    assert not finder.find(np.full(5, 0.2), np.zeros(5, bool)).any()
