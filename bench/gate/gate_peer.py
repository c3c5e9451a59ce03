"""What a team would write with pytest-benchmark alone. gate.py runs it."""

import os

import pipelines


def test_epoch(benchmark):
    loader = getattr(pipelines, os.environ["PIPELINE"])()

    def epoch():
        for _ in loader:
            pass

    epoch()  # starts the workers
    benchmark(epoch)
