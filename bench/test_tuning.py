"""How long `autotune` takes to answer."""

import time

import pytest
from torch.utils.data import DataLoader

import ddp_bench


class Remote:
    """Waits for each sample, so that workers help on any machine."""

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        time.sleep(0.004)
        return index


@pytest.mark.parametrize("budget", [pytest.param(6, marks=pytest.mark.short), 60])
def test_tuning_time(benchmark, budget):
    arguments = {"batch_size": 8, "step_time": 0.02, "budget": budget, "cache": False}
    settings = benchmark.pedantic(ddp_bench.autotune, args=(Remote(),), kwargs=arguments)
    benchmark.extra_info.update(settings)
    assert settings["num_workers"] >= 2  # a batch waits 32 ms, and a step takes 20
    assert next(iter(DataLoader(Remote(), batch_size=8, **settings))).tolist() == list(range(8))


def test_cached_answer(benchmark, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = ddp_bench.autotune(Remote(), batch_size=8, step_time=0.02)
    again = benchmark(ddp_bench.autotune, Remote(), batch_size=8, step_time=0.02)
    assert again == first and again.report.trials == first.report.trials  # nothing was measured
