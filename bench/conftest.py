"""`pytest bench --benchmark-json results/benchmarks/pytest.json` measures and stores everything.
`pytest bench -m short` is the form that CI runs: its assertions hold however slow or noisy the
machine is."""


def pytest_configure(config):
    config.addinivalue_line("markers", "short: the form of the benchmarks that CI runs")


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["node"] = ""  # a stored file names no host
