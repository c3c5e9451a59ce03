"""Each job of a table runs with a stock DataLoader, and with ours under random switches."""

import gc
import multiprocessing
import random
from contextlib import closing
from functools import partial

import pytest
from torch.utils.data import DataLoader

from ddp_bench import adaptive
from ddp_bench.base.records.settings import Settings
from ddp_bench.job.tuner import decoded_cache
from ddp_bench.job.tuner.tuner import LiveTuner
from ddp_bench.loader.hooks import recorder
from ddp_bench.loader.resizable import iterator
from tests.job.tuner import generated_jobs
from tests.job.tuner.generated_jobs import Job, Script, equal_streams, pairwise_jobs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

ANY_JOB = {
    "prefetch": [1, 2, 3],
    "persistent": [False, True],
    "start_method": ["fork", "forkserver"],
    "drop_last": [False, True],
    "draws": [(), ("torch",), ("random", "numpy"), ("torch", "random", "numpy")],
    "bad_sample": [None, 17],
    "large": [False, True],
    "thread": [False, True],
    "reseeds": [False, True],
    "edits_in_epoch": [False, True],
    "signal": [None, "handled", "raises"],
    "decodes": [False, True],
}
RESIZED = pairwise_jobs(
    **ANY_JOB,
    workers=[2, 3],
    long_epochs=[True, False],
    sampler=["random", "distributed", "own generator", "replacement", "hardest", "unbatched"],
    dataset=["plain", "reopens"],
    collate=["default", "scales", "records"],
    init=[None, "constant", "by seed"],
    edit=["nested", "tensor", "global", "batch size"],
    other_rank_differs_in=[None, "torch", "numpy"],
)
KEPT = pairwise_jobs(
    **ANY_JOB,
    workers=[0, 1, 2],
    sampler=["weighted", "subset", "endless", "gambles"],
    dataset=["plain", "stream", "counts", "generator", "asks worker"],
    collate=["default", "counts", "records"],
    init=[None, "by seed", "stores seed"],
    edit=["attribute", "collate", "batch size"],
)
SPAWNED = Job(start_method="spawn", persistent=True, edit="attribute", draws=())


@pytest.fixture(scope="module", autouse=True)
def warm():
    """Starts what lasts as long as the process, so that it is not taken for a leak."""
    multiprocessing.set_forkserver_preload([generated_jobs.__name__, LiveTuner.__module__])
    list(adaptive(DataLoader([0], num_workers=2, multiprocessing_context="forkserver")))
    list(DataLoader([0], num_workers=1, multiprocessing_context="forkserver"))
    list(adaptive(DataLoader([0])))
    gc.collect()
    gc.freeze()  # each later collection would take a tenth of a second


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setattr(decoded_cache, "_CACHES", {})
    monkeypatch.delitem(recorder._LISTENERS, "decoded", raising=False)
    with closing(decoded_cache.node_cache(2**23)) as made:
        yield made
    recorder._LISTENERS.pop("decoded", None)


def switched(monkeypatch, seed, **arguments):
    """`adaptive` with random switches in place of the tuner's, and the worker counts that ran."""
    choose, counts = random.Random(seed), set()

    def switch(tuner):
        control, given = tuner.control, tuner.control.script_settings
        counts.add(control.running.num_workers)
        if len(counts) == 1 or choose.random() < 0.3:
            workers = choose.choice([n for n in range(1, 5) if n != control.running.num_workers])
            prefetch = choose.choice([1, 2, 5])
            control.settings = Settings.of(workers, prefetch, given.persistent_workers)

    monkeypatch.setattr(LiveTuner, "_before_batch", switch)
    monkeypatch.setattr(LiveTuner, "_on_failure", lambda *_: None)
    return partial(adaptive, **arguments), counts


def tuned_like_stock(job, cache, monkeypatch, folder):
    """The stock script and the tuned one, which must have seen the same."""
    print(job)
    monkeypatch.setattr(iterator, "_SHORT_EPOCH_S", 0 if job.long_epochs else 1000)
    cached = {"decoded_cache": cache.header().size_bytes} if job.decodes else {}
    wrap, counts = switched(monkeypatch, job.seed, **cached)
    stock, tuned = Script(job, None, folder), Script(job, wrap, folder)
    assert tuned.seen == stock.seen
    assert (cache.header().hits > 0) == job.decodes
    if job.keeps_torchs_iterator:
        assert not counts and tuned.draws == stock.draws
    else:
        assert tuned.left == (0, 0, set())  # descriptors, threads, processes
        assert (counts == {job.workers}) == job.depends_on_its_worker
    return stock, tuned


@pytest.mark.parametrize("job", [*KEPT, SPAWNED], ids=lambda job: f"{job.start_method}-{job.seed}")
def test_the_job_is_the_same(job, cache, monkeypatch, tmp_path):
    tuned_like_stock(job, cache, monkeypatch, tmp_path)


@pytest.mark.parametrize("job", RESIZED, ids=lambda job: f"{job.start_method}-{job.seed}")
def test_a_resized_job_is_the_same_and_repeats_its_draws(job, cache, monkeypatch, tmp_path):
    stock, tuned = tuned_like_stock(job, cache, monkeypatch, tmp_path)
    if job.draws:
        # With the same seeds, this is the same rank again, under other switches.
        other_rank = Script(job, switched(monkeypatch, ~job.seed)[0], tmp_path, other_rank=True)
        if job.other_rank_differs_in:
            stock_rank = Script(job, None, tmp_path, other_rank=True)
            assert equal_streams(tuned, other_rank) == equal_streams(stock, stock_rank)
        else:
            assert other_rank.draws == tuned.draws
        for (_, epoch), values in tuned.draws.items():
            assert epoch == "peek" or job.persistent or len(set(values)) == len(values)
