"""Ranks under several `run` commands, over a real store, with a loop on a simulated clock."""

from dataclasses import replace

import pytest

from ddp_bench.base.records.loader_spec import LoaderSpec
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.telemetry.usage import this_rank
from ddp_bench.job.collector.collector import JobCollector
from ddp_bench.job.in_rank import mailbox, messages, relay
from ddp_bench.job.in_rank.periods import SettingsValues
from tests.e2e.running import until
from tests.job.in_rank.test_mailbox import mailbox_of
from tests.job.in_rank.test_monitor import EMPTY, Job

NAME = "train.py:1"


def periods_of(monkeypatch, wait_s, step_s, batches=100):
    with monkeypatch.context() as patches:
        job = Job(patches, lambda batch: wait_s, batches=batches)
        for _ in job:
            job.now += step_s
    return job.periods


def facts_of(rank, size):
    spec = LoaderSpec(replace(this_rank(), host=f"host{rank}"))
    values = SettingsValues.of(Settings())
    return messages.LoaderFacts(rank, size, spec, None, "Toy", values, 4, False)


def rank_with(store, folder, rank, size, periods):
    (own := folder / f"run{rank}").mkdir(exist_ok=True)
    box = mailbox_of(store, rank, size)
    topic = relay.Relay(box, own, lambda: None)
    for period in periods:
        topic.add(NAME, facts_of(rank, size), period)
    box.subscribe(topic)
    return box, topic


def attempt(store, folder, first, *others, lost=()):
    """One process group's life. `first` and `others` are the ranks' periods."""
    size = 1 + len(others)
    gatherer, _ = rank_with(store, folder, 0, size, ())
    until((folder / "run0" / messages.NOTES_FILE).exists)
    for rank, periods in enumerate(others, 1):
        box, topic = rank_with(store, folder, rank, size, periods)
        if rank in lost:
            topic.letter = lambda is_last, letter=topic.letter: letter(False)
        box.close_at_exit()
    for content in (facts_of(0, size), *first):
        messages.send(folder / "run0", NAME, content)
    gatherer.close_at_exit()


def concluded(collector):
    collector.poll()
    collector.assess(final=True)
    return collector.fill(EMPTY)


def test_a_restarted_rank_counts_once_and_the_store_does_not_grow(store, tmp_path, monkeypatch):
    quick, slow = periods_of(monkeypatch, 0.0, 0.04), periods_of(monkeypatch, 0.03, 0.01)
    collector = JobCollector(tmp_path / "run0", origin=0.0)
    attempt(store, tmp_path, quick, quick, slow)
    (trial,), keys = concluded(collector).trials, store.num_keys()
    assert (trial.world_size, trial.straggler_rank) == (3, 2)
    assert trial.data_wait_by_rank == pytest.approx((0, 0, 0.75), abs=0.01)
    assert trial.step_s == pytest.approx(0.01, rel=0.02)
    assert collector.slow_host() == "Node 2 is host2."

    attempt(store, tmp_path, quick, slow)  # with a node fewer
    (again,) = concluded(collector).trials
    assert (again.world_size, again.straggler_rank, store.num_keys()) == (2, 1, keys)
    assert again.samples_per_s == pytest.approx(trial.samples_per_s * 2 / 3, rel=0.01)


def test_a_lost_node_is_named(store, tmp_path, monkeypatch):
    monkeypatch.setattr(mailbox, "_AT_EXIT_S", 0.5)
    periods = periods_of(monkeypatch, 0.03, 0.01)
    attempt(store, tmp_path, periods, periods[:-1], (), lost=(1, 2))
    run = concluded(JobCollector(tmp_path / "run0", origin=0.0))
    said = {warning.kind: warning.message for warning in run.warnings}
    assert "rank 1 never came" in said["lost_ranks"] and "from rank 2" in said["some_ranks"]
    assert run.loaders[0].ranks == (0, 1)


def test_a_note_stays_small_however_long_the_job_is(store, tmp_path, monkeypatch):
    topic = relay.Relay(mailbox_of(store, 1, 2), tmp_path, lambda: None)
    for period in periods_of(monkeypatch, 0.06, 0.001, batches=20_000):
        topic.add(NAME, facts_of(1, 2), period)
    assert 1000 < len(topic.letter(False)) < 16_000
