"""The `loader_benchmark` fixture.

This loads in every pytest run of whoever installs us, so it imports only pytest until used.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from collections.abc import Callable

    from ddp_bench.base.records.trial import Trial

_MEASURED = pytest.StashKey["list[tuple[str, Trial]]"]()
_SHORTEST_ROUND_S = 0.5


class _WithPytestBenchmark:
    """Provides the fixture where pytest-benchmark is installed."""

    @pytest.fixture
    def loader_benchmark(
        self, request: pytest.FixtureRequest, benchmark: Any
    ) -> Callable[..., Trial]:
        """Measures a dataset, a DataLoader or a factory of either on real ranks:
        `loader_benchmark(dataset, batch_size=64, num_workers=2, gpus=1, step_time=0.026)`."""
        return partial(_measure, request, benchmark)


class _WithoutPytestBenchmark:
    """Provides the fixture where pytest-benchmark is missing or switched off."""

    @pytest.fixture
    def loader_benchmark(self, request: pytest.FixtureRequest) -> Callable[..., Trial]:
        """Measures a dataset or a DataLoader. Install pytest-benchmark to save and compare."""
        return partial(_measure, request, None)


def pytest_configure(config: pytest.Config) -> None:
    # --benchmark-only and --benchmark-skip count a test as a benchmark only if it uses the fixture
    # `benchmark`. Ours must therefore ask for that one, but only where it exists.
    present = hasattr(config.option, "benchmark_disable")
    config.pluginmanager.register(_WithPytestBenchmark() if present else _WithoutPytestBenchmark())


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if measured := config.stash.get(_MEASURED, None):
        from ddp_bench.results.reports.comparison import benchmark_table

        terminalreporter.section("loader benchmarks", sep="-")
        terminalreporter.write_line(benchmark_table(measured))


def _measure(request: pytest.FixtureRequest, benchmark: Any, data: Any, **arguments: Any) -> Trial:
    """The fixture's function: measures the loader in rounds, and records the result."""
    __tracebackhide__ = True
    from ddp_bench.base.errors import JobFailure, UserError
    from ddp_bench.checks.compare.fixture_runner import extra_info, open_fixture_runner

    plugins = request.config.pluginmanager.get_plugins()
    # The ranks cannot import the test's own modules, so their classes are pickled by value.
    conftests = [each for each in plugins if getattr(each, "__name__", "").endswith("conftest")]
    count, round_s = _rounds(request, benchmark)
    try:
        with open_fixture_runner(data, arguments, [request.module, *conftests]) as runner:
            if benchmark is None:
                for _ in range(count):
                    runner.run(round_s)
            else:
                benchmark.pedantic(runner.run, args=(round_s,), rounds=count)
            trial = runner.trial()
    except (JobFailure, UserError) as error:
        detail = getattr(error, "detail", None) or ""
        raise pytest.fail.Exception(f"{error}\n{detail}".strip(), pytrace=False) from None

    if benchmark is not None and benchmark.enabled:
        # It timed our whole call, messages to the ranks included. Put the ranks' own figure in
        # its place, in seconds per sample, which makes its OPS column samples/s.
        timed = trial.observations[:count]
        benchmark.stats.stats.data[:] = [1 / observation.samples_per_s for observation in timed]
        benchmark.extra_info.update(extra_info(trial))
    if benchmark is None or benchmark.enabled:
        request.config.stash.setdefault(_MEASURED, []).append((request.node.name, trial))
    return trial


def _rounds(request: pytest.FixtureRequest, benchmark: Any) -> tuple[int, float]:
    """How many rounds, and how long each is, from pytest-benchmark's own options."""
    marker = request.node.get_closest_marker("benchmark")
    marked = marker.kwargs if marker else {}

    def option(name: str, default: float) -> float:
        return float(marked.get(name, request.config.getoption(f"benchmark_{name}", default)))

    count = max(int(option("min_rounds", 5)), 1)
    return count, max(option("max_time", 1) / count, option("min_time", 0), _SHORTEST_ROUND_S)
