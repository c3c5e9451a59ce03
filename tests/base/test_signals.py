import signal

import pytest

from ddp_bench.base.signals import SAMPLING, OurHandler


@pytest.fixture
def handle():
    previous = signal.getsignal(SAMPLING)
    yield lambda action: signal.signal(SAMPLING, OurHandler(action))
    signal.signal(SAMPLING, previous)


def test_our_handler_never_interrupts_itself(handle):
    calls = []
    handle(lambda frame: (calls.append(frame), signal.raise_signal(SAMPLING)))
    signal.raise_signal(SAMPLING)
    signal.raise_signal(SAMPLING)
    assert len(calls) == 2


@pytest.mark.parametrize("error", [RecursionError, OSError])
def test_our_handlers_errors_do_not_reach_the_script(handle, error):
    calls = []

    def fail(frame):
        calls.append(frame)
        raise error

    handle(fail)
    signal.raise_signal(SAMPLING)
    assert len(calls) == 1
