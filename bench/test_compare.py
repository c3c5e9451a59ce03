"""How long `compare` takes to reach the right verdict. gate.py measures how often it does."""

from pathlib import Path

import pytest

import ddp_bench

PIPELINES = Path(__file__).with_name("common") / "pipelines.py"


@pytest.mark.parametrize(
    ("base", "new", "budget", "regressed"),
    [
        # These two sleep, so the difference shows however busy the machine is.
        pytest.param("waiting", "waiting_longer", 1, True, marks=pytest.mark.short),
        ("identical", "slower_20", None, True),
        ("identical", "identical", None, False),
    ],
)
def test_time_to_a_verdict(benchmark, base, new, budget, regressed):
    versions = f"{PIPELINES}:{base}", f"{PIPELINES}:{new}"
    result = benchmark.pedantic(ddp_bench.compare, args=versions, kwargs={"budget": budget})
    benchmark.extra_info.update(verdict=result.verdict, ratio=result.ratio)
    assert result.ratio is not None, result.reason  # a crash is "regressed" too
    assert (result.verdict == "regressed") == regressed, result
