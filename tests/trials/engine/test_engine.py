"""The trial runner, the evaluator, the grid search and the tuner, on simulated ranks."""

import time
from dataclasses import replace

import pytest

from ddp_bench.base.errors import JobFailure
from ddp_bench.base.records.case import Case, StepSpec
from ddp_bench.base.records.loader_spec import DatasetFacts
from ddp_bench.base.records.options import Options
from ddp_bench.base.records.settings import Settings
from ddp_bench.trials.engine import findings
from ddp_bench.trials.engine.evaluator import Evaluator
from ddp_bench.trials.engine.grid_search import GridSearch
from ddp_bench.trials.engine.run_writer import recording
from ddp_bench.trials.engine.trial_runner import TrialRunner
from ddp_bench.trials.engine.trials import TrialSet
from ddp_bench.trials.engine.tuning import Tuner, TuningOptions, assuming_host_work
from tests.trials.engine.fake_executor import SPEC, FakeExecutor, FakeRank

EMULATED, REAL = StepSpec(kind="emulated", seconds=0.01), StepSpec(kind="user", name="step")
STREAM = replace(SPEC, stream=True, epoch_batches=None, samples=None)
DATASET = "synthetic"


def case_of(step=EMULATED, ranks=1, **more):
    return Case(dataset=DATASET, world_size=ranks, batch_size=10, step=step, **more)


def evaluator_of(*ranks, step=EMULATED, **how):
    case = case_of(step, len(ranks))
    return Evaluator(TrialRunner(FakeExecutor(*ranks), case, **how), TrialSet(case))


def trial_of(evaluator, settings):
    evaluator.observe(settings, 0.3)
    return evaluator.trials.by_settings[settings]


def swept(rank, folder, **options):
    options = Options(dataset=(DATASET,), step_time=0.01, **options)
    with recording("sweep", options, FakeExecutor(rank), folder, None, None) as writer:
        complete = GridSearch(writer, case_of(), None, share_s=20.0, after_s=0.0).run()
        return writer.run, complete


def test_a_setting_goes_down_and_its_figures_come_up():
    trial = trial_of(evaluator_of(FakeRank(wait_s=0.08)), Settings.of(4))
    epoch_s = 250 * 0.08 + 4 * 0.01
    assert trial.samples_per_s == pytest.approx(10_000 / epoch_s)
    assert trial.gpu_utilization == trial.ceiling_share == pytest.approx(10 / epoch_s)
    assert trial.data_wait == pytest.approx(1 - 10 / epoch_s)
    assert (trial.bottleneck, trial.utilization_source) == ("io", "emulated")


SLOW_STARTS = {
    "five alike": lambda batch: 1.5 if batch < 5 else 1.0,
    "halving": lambda batch: 1 + 0.5**batch * 2,
    "over twenty": lambda batch: max(1.0, 2 - batch / 20),
}


@pytest.mark.parametrize("shape", SLOW_STARTS)
@pytest.mark.parametrize("persistent", [False, True])
def test_a_slow_start_is_charged_once_to_each_epoch_that_has_one(shape, persistent):
    slow = SLOW_STARTS[shape]
    evaluator = evaluator_of(FakeRank(wait_s=0.2, slow=slow))
    trial = trial_of(evaluator, Settings.of(4, persistent=persistent))
    bursts = 250 if persistent else sum(map(slow, range(250)))
    assert trial.samples_per_s == pytest.approx(10_000 / (bursts * 0.2), rel=0.04)
    assert "slow_start" not in [notice.kind for notice in findings.notices(evaluator, trial)]


def test_the_tuner_does_not_add_workers_for_a_slow_start():
    def tuned(slow):
        rank = FakeRank(wait_s=0.05, slow=slow, spec=replace(SPEC, epoch_batches=100_000))
        return Tuner(evaluator_of(rank), TuningOptions()).run().recommendation

    assert tuned(SLOW_STARTS["five alike"]).settings.num_workers == tuned(None).settings.num_workers


@pytest.mark.parametrize(("shape", "slow_batches"), [(None, 1), ("five alike", 5)])
def test_a_probe_shows_the_slow_start_too_and_its_costs_are_the_settled_ones(shape, slow_batches):
    evaluator = evaluator_of(FakeRank(wait_s=0.05, slow=SLOW_STARTS.get(shape)))
    evaluator.pilot(warm_up=False)
    probe = evaluator.observe(Settings.of(4), 0.25, stepped=False, bursts=1)
    assert probe.window.batches == 40
    assert probe.profile.typical_wait_s == pytest.approx(0.05, rel=0.02)
    assert evaluator.observe(Settings.of(4), 0.25).window.slow_batches == slow_batches


def test_a_cost_that_is_still_falling_widens_the_interval_and_is_warned_of():
    rank = FakeRank(wait_s=0.2, slow=lambda batch: max(1.0, 2 - batch / 20))
    evaluator = evaluator_of(rank, deadline=time.monotonic() + 10)
    evaluator.pilot(warm_up=False)
    trial = trial_of(evaluator, Settings.of(4, persistent=True))
    assert trial.interval[0] == trial.samples_per_s < 0.85 * trial.interval[1]
    assert "slow_start" in [notice.kind for notice in findings.notices(evaluator, trial)]


def test_utilization_is_the_devices_own_time_and_not_the_time_in_the_step():
    rank = FakeRank(cpu_s=0.01, step_s=0.04, host_s=0.04, device_s=0.012)
    trial = trial_of(evaluator_of(rank, step=REAL), Settings.of(1))
    assert trial.gpu_utilization == pytest.approx(0.3, abs=0.001)
    assert (trial.bottleneck, round(trial.ceiling_share, 2)) == ("step", 1.0)


def test_a_step_that_workers_slow_down_is_not_the_bottleneck():
    trial = trial_of(evaluator_of(FakeRank(0.2, 0, 0.02, 0.02), step=REAL), Settings.of(16, 4))
    assert trial.samples_per_s == pytest.approx(10 * 8 / 0.22, rel=0.03)
    assert trial.bottleneck == "cpu"


@pytest.mark.parametrize("length", [10, 30, 45, 60, 300, 1000])
def test_a_window_is_a_whole_epoch_or_leaves_the_queue_full(length):
    rank = FakeRank(wait_s=0.01, spec=replace(SPEC, epoch_batches=length))
    trial_of(evaluator_of(rank), Settings.of(4, 8, pin=True))
    window = rank.windows[-1]
    assert window.whole == (length <= 60)  # 32 batches to fill the queue, 8 to time, 32 to spare
    assert window.batches == length if window.whole else window.batches + 32 <= length
    assert window.whole or window.lead >= 32  # the first pinned allocations


def test_no_run_reads_what_an_earlier_one_read():
    evaluator = evaluator_of(rank := FakeRank(wait_s=0.01))
    for workers in (0, 2, 4):
        evaluator.observe(Settings.of(workers), 0.3)
    for first, second in zip(rank.windows, rank.windows[1:], strict=False):
        assert second.position >= first.position + first.batches + first.settings.queued_batches


def test_a_setting_that_would_not_fit_is_skipped_without_being_run():
    evaluator = evaluator_of(rank := FakeRank(wait_s=0.01, batch_bytes=2**28))
    evaluator.pilot(warm_up=False)
    trial = trial_of(evaluator, Settings.of(8, 4))
    assert (trial.status, len(rank.windows)) == ("skipped", 1)
    assert "/dev/shm" in trial.reason


def test_a_stream_that_workers_would_repeat_gets_one_worker():
    rank = FakeRank(wait_s=0.05, spec=STREAM, length=10**6, repeats="Every worker gives all.")
    tuned = Tuner(evaluator_of(rank), TuningOptions()).run()
    assert tuned.recommendation.settings.num_workers == 1
    assert max(window.settings.num_workers for window in rank.windows) == 1


def test_ranks_with_unequal_streams_get_no_pick_from_a_run_that_missed_the_end():
    ranks = [FakeRank(wait_s=0.001, spec=STREAM, length=length) for length in (100, 120)]
    evaluator = evaluator_of(*ranks)
    evaluator.observe(Settings.of(2), 2.0)
    assert "unequal" in trial_of(evaluator, Settings.of(1)).reason


def test_with_no_step_unequal_ranks_are_a_warning():
    ranks = [FakeRank(wait_s=0.01, spec=replace(SPEC, epoch_batches=n)) for n in (900, 1000)]
    evaluator = evaluator_of(*ranks, step=StepSpec())
    notices = findings.notices(evaluator, trial_of(evaluator, Settings()))
    assert "uneven_steps" in [notice.kind for notice in notices]


def test_a_dataset_that_caches_is_measured_full_and_workers_do_not_inherit_that():
    spec = replace(SPEC, epoch_batches=50, facts=DatasetFacts(caches=True))
    evaluator = evaluator_of(rank := FakeRank(wait_s=0.02, spec=spec))
    pick = trial_of(evaluator, Settings())
    trial_of(evaluator, Settings.of(2))
    _, zero, forgot, restarting = rank.windows
    assert (zero.rehearse, forgot, restarting.rehearse) == (True, "forgot", False)
    assert "dataset_cache" in [notice.kind for notice in findings.notices(evaluator, pick)]


def test_the_tuner_leaves_the_step_its_core():
    tuned = Tuner(evaluator_of(FakeRank(0.14, 0, 0.02, 0.02), step=REAL), TuningOptions()).run()
    assert tuned.recommendation.settings.num_workers == 7
    assert tuned.recommendation.samples_per_s == pytest.approx(500, rel=0.02)


def test_a_dataset_that_cannot_be_forked_gets_no_workers_and_no_trial():
    spec = replace(SPEC, own_settings=Settings.of(4), facts=DatasetFacts(fork_problem="A pool."))
    tuned = Tuner(evaluator_of(rank := FakeRank(spec=spec)), TuningOptions(in_job=True)).run()
    assert (tuned.recommendation.settings, rank.windows) == (Settings(), [])
    assert tuned.notices[0].message == "A pool."


def test_a_budget_that_has_run_out_leaves_the_settings_as_given():
    rank = FakeRank(wait_s=0.5, spec=replace(SPEC, own_settings=Settings.of(3)))
    tuned = Tuner(evaluator_of(rank, deadline=time.monotonic()), TuningOptions()).run()
    assert (tuned.recommendation.settings, tuned.notices[0].kind) == (Settings.of(3), "budget")


@pytest.mark.parametrize(
    ("cpu_seconds", "has_gpu", "assumed"), [(None, True, 0.01), (None, False, None), (0.0, True, 0)]
)
def test_beside_a_gpu_a_step_of_known_length_uses_a_core(cpu_seconds, has_gpu, assumed):
    step = EMULATED.model_copy(update={"cpu_seconds": cpu_seconds})
    assert assuming_host_work(step, has_gpu).cpu_seconds == assumed


def test_a_sweep_repeats_its_contenders_and_not_its_poor_settings(tmp_path):
    run, complete = swept(FakeRank(wait_s=0.035), tmp_path)
    (pick,) = run.recommendations
    observations = {trial.settings: len(trial.observations) for trial in run.trials}
    assert complete and pick.settings == Settings.of(5)
    assert (observations[Settings()], observations[pick.settings]) == (1, 2)


def test_a_failure_is_stored_and_the_sweep_goes_on(tmp_path):
    rank = FakeRank(wait_s=0.02, fails=lambda s: s.num_workers == 2 and JobFailure("no disk"))
    run, _ = swept(rank, tmp_path, num_workers=(1, 2, 3))
    outcomes = {trial.settings.num_workers: trial.reason for trial in run.trials}
    assert (outcomes[1], outcomes[2], outcomes[3]) == (None, "no disk", None)


def test_an_error_that_every_setting_meets_ends_the_sweep(tmp_path):
    run, _ = swept(
        FakeRank(fails=lambda s: JobFailure("no label")), tmp_path, num_workers=(1, 2, 3)
    )
    assert (len(run.trials), run.recommendations) == (2, ())


def test_once_the_budget_is_spent_the_rest_of_a_large_grid_is_left_for_resume(
    tmp_path, monkeypatch
):
    rank = FakeRank(wait_s=0.02)
    monkeypatch.setattr(TrialRunner, "time_left", lambda self: 100.0 * (len(rank.windows) < 6))
    run, complete = swept(rank, tmp_path, num_workers=(1, 2), prefetch_factor=tuple(range(1, 21)))
    assert not complete
    assert [trial.status for trial in run.trials].count("skipped") == len(run.trials) - 3 > 35
