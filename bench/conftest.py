"""`pytest bench` measures everything. `pytest bench -m short` is the form that CI runs: its
assertions hold however slow or noisy the machine is."""


def pytest_configure(config):
    config.addinivalue_line("markers", "short: the form of the benchmarks that CI runs")
