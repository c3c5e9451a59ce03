import pytest

from ddp_bench.analysis.search import race
from ddp_bench.analysis.search.grid import affordable, grid
from ddp_bench.analysis.search.pick import cheapest, choose, recommendation
from ddp_bench.base.records.loader_spec import RankInfo
from ddp_bench.base.records.options import Options
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Observation, Trial
from ddp_bench.trials.engine import warnings


def trial(workers, rate, **more):
    case = {"dataset": "x", "world_size": 1, "batch_size": 1, "step": "none"}
    return Trial(**case, settings=Settings.of(workers), samples_per_s=rate, **more)


def test_the_cheapest_within_2_percent_is_chosen():
    trials = [trial(1, 97), trial(2, 98.5), trial(4, 100), trial(8, 200, status="unsafe")]
    assert choose(trials) is trials[1]


def test_where_the_step_is_the_limit_the_loader_has_a_fifth_to_spare():
    loads = {2: 0.97, 3: 0.65, 4: 0.5}
    trials = [trial(n, 100, bottleneck="step", loader_load=load) for n, load in loads.items()]
    assert choose(trials) is trials[1]


def test_persistence_is_turned_on_only_for_a_gain_that_matters():
    restarting, persistent = Settings.of(2), Settings.of(2, persistent=True)
    assert cheapest({restarting: 97.5, persistent: 98.5, Settings.of(4): 100}) == Settings.of(4)
    assert cheapest({restarting: 90, persistent: 100}) == persistent
    assert cheapest({persistent: 100}) == persistent


def test_neither_a_pick_nor_a_gain_is_drawn_from_noise():
    zero, sound = trial(0, 20, interval=(19, 21)), trial(2, 50, interval=(48, 52))
    lucky, close = trial(4, 65, interval=(0.5, 8440)), trial(1, 48.5, interval=(44, 53))
    assert choose([zero, sound, lucky]) is sound
    found = recommendation(sound, [zero, sound, lucky], rule=4)
    assert (found.gain_over_default, found.gain_over_rule, found.interval) == (2.5, None, (48, 52))
    assert recommendation(sound, [sound, close], rule=1).gain_over_rule is None


def test_invalid_and_duplicate_combinations_never_run():
    axes = {"prefetch_factor": (2, 4), "persistent_workers": (True,), "pin_memory": (True, False)}
    found = grid(Options(num_workers=(0, 2), **axes), 8, Settings.of(2), can_pin=False)
    assert found == [Settings(), Settings.of(2, 2, True), Settings.of(2, 4, True)]


@pytest.mark.parametrize("cores", [1, 16, 128])
def test_the_default_grid_is_cut_to_the_time_and_keeps_the_likely_best(cores):
    centre = Settings.of(cores, pin=True)
    whole = grid(Options(), cores, centre, can_pin=True)
    assert any(not one.pin_memory for one in whole)
    kept = affordable(whole, 30, lambda one: 5.0)
    assert (len(kept), kept[0]) == (6, centre)


def test_settings_take_turns_and_only_contenders_get_more():
    slow, close, best = (Settings.of(workers) for workers in (0, 2, 4))
    true, seen, order = {slow: 50, close: 97, best: 100}, {slow: [], close: [], best: []}, []
    for settings, number in race.turns(lambda: seen):
        seen[settings].append(true[settings] * (1.03 if number % 2 else 0.97))
        order.append(settings)
    assert order[:6] == [slow, close, best, best, close, slow]
    assert set(order[6:]) == {close, best}


def test_reasons_for_doubt_are_told_only_when_they_hold():
    place = RankInfo("here", 0, frozenset(range(8)), 8, 10**9, 10**9)

    def load(cores):
        return [Observation.model_construct(seconds=1.0, other_cores=cores)]

    told = [
        (warnings.other_load(load(3.0), place), warnings.other_load(load(0.2), place)),
        (warnings.bound_workers(1, place), warnings.bound_workers(8, place)),
        (warnings.page_cache("x", 10**6, place), warnings.page_cache("x", 10**12, place)),
        tuple(warnings.wide_interval(trial(1, 100, interval=(0, high))) for high in (130, 105)),
    ]
    assert [(len(list(yes)), len(list(no))) for yes, no in told] == [(1, 0)] * 4
