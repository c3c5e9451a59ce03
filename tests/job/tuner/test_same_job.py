"""Each generated job runs with a stock DataLoader, and with ours under random switches.

For a longer search: SAME_JOB_SEEDS=500 pytest tests/job/tuner/test_same_job.py
"""

import gc
import multiprocessing
import os
import random
from contextlib import closing
from functools import partial

import pytest
from torch.utils.data import DataLoader

from ddp_bench import adaptive
from ddp_bench.base.records.settings import Settings
from ddp_bench.job.tuner import decoded_cache
from ddp_bench.job.tuner.tuner import LiveTuner
from tests.job.tuner import generated_jobs
from tests.job.tuner.generated_jobs import Script, equal_streams, generate

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

SEEDS = int(os.environ.get("SAME_JOB_SEEDS", 24))
JOBS = [
    *(("fork", seed) for seed in range(SEEDS)),
    *(("forkserver", 1000 + n) for n in range(SEEDS // 6)),
]


@pytest.fixture(scope="module", autouse=True)
def warm():
    """Starts what lasts as long as the process, so that it is not taken for a leak."""
    multiprocessing.set_forkserver_preload([generated_jobs.__name__, LiveTuner.__module__])
    list(adaptive(DataLoader([0], num_workers=1, multiprocessing_context="forkserver")))
    list(DataLoader([0], num_workers=1, multiprocessing_context="forkserver"))
    list(adaptive(DataLoader([0])))
    gc.collect()
    gc.freeze()  # each later collection would take a tenth of a second


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setattr(decoded_cache, "_CACHES", {})
    with closing(decoded_cache.node_cache(2**23)) as made:
        yield made


def switched(monkeypatch, seed, **arguments):
    """`adaptive`, with random switches in place of the tuner's, and the counts that ran."""
    choose, counts = random.Random(seed), set()

    def switch(tuner):
        control, given = tuner.control, tuner.control.given
        counts.add(control.running.num_workers)
        if choose.random() < 0.3 and not tuner.why_stock:
            control.check_wanted = not control.check
            workers = choose.randint(min(given.num_workers, 1), 3)
            control.settings = Settings.of(
                workers, choose.choice([1, 2, 5]), given.persistent_workers
            )

    monkeypatch.setattr(LiveTuner, "_before_batch", switch)
    monkeypatch.setattr(LiveTuner, "_on_failure", lambda *_: None)
    return partial(adaptive, **arguments), counts


@pytest.mark.parametrize(("start_method", "seed"), JOBS)
def test_the_job_is_the_same(start_method, seed, cache, monkeypatch, tmp_path):
    job = generate(seed, start_method)
    print(job)
    stock = Script(job, None, tmp_path)
    tuned = Script(job, switched(monkeypatch, seed)[0], tmp_path)
    cached = {"decoded_cache": cache.header().size_bytes} if job.decodes else {}
    reads = cache.header().hits
    again = Script(job, switched(monkeypatch, ~seed, **cached)[0], tmp_path)
    assert cache.header().hits > reads or not (job.decodes and job.workers)
    assert tuned.seen == stock.seen
    assert again.seen == stock.seen
    assert tuned.left == again.left == (0, 0, set())  # descriptors, threads, processes
    assert again.draws == tuned.draws
    if job.draws:
        stock_rank = Script(job, None, tmp_path, other_rank=True)
        tuned_rank = Script(job, switched(monkeypatch, seed + 1)[0], tmp_path, other_rank=True)
        assert equal_streams(tuned, tuned_rank) == equal_streams(stock, stock_rank)
        for (_, epoch), values in tuned.draws.items():
            assert epoch == "peek" or job.persistent or len(set(values)) == len(values)


@pytest.mark.parametrize(
    ("start_method", "data"), [("fork", "plain"), ("forkserver", "plain"), ("fork", "reopens")]
)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_plain_job_does_get_other_workers(start_method, data, workers, monkeypatch, tmp_path):
    plain = {"dataset": data, "collate": "scales", "sampler": "random", "bad_sample": None}
    quiet = {"init": None, "thread": False, "edit": None, "signal": None, "persistent": False}
    job = generated_jobs.Job(
        **vars(generate(0, start_method)) | plain | quiet | {"workers": workers}
    )
    wrap, counts = switched(monkeypatch, 0)
    Script(job, wrap, tmp_path)
    assert {2, 3} <= counts
