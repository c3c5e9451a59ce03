import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ddp_bench.base.errors import UserError
from ddp_bench.base.process.foreground import foreground
from tests.e2e.running import is_gone, until

JOB = """
import os, signal, sys
numbers = signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGTERM
assert not signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print(0, flush=True)
while (number := signal.sigwait(numbers)) != signal.SIGTERM:
    print(int(number), flush=True)
sys.exit(7)
"""
WATCHER = """
import os, signal, sys
from ddp_bench.base.process.foreground import foreground
for number in signal.SIGINT, signal.SIGQUIT:
    signal.signal(number, signal.SIG_DFL)
command = [sys.executable, "-c", sys.argv[1]]
exec(sys.argv[2])
with foreground(command, os.environ) as child:
    pass
sys.exit(child.returncode)
"""


@contextlib.contextmanager
def watching(setup=""):
    """A watcher with no program on its PATH, whose job prints the signals that it gets."""
    with subprocess.Popen(
        [sys.executable, "-c", WATCHER, JOB, setup],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"PATH": "no-such-folder"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as watcher:
        try:
            assert watcher.stdout.readline() == "0\n"
            yield watcher
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(watcher.pid, signal.SIGKILL)


def witness_of(watcher):
    children = psutil.Process(watcher.pid).children
    return until(lambda: next((each for each in children() if "-I" in each.cmdline()), None))


def assert_passes_signals_on_and_ends_with_the_job(watcher):
    watcher.send_signal(signal.SIGUSR1)
    assert int(watcher.stdout.readline()) == signal.SIGUSR1
    watcher.terminate()
    assert (watcher.stdout.read(), watcher.wait()) == ("", 7)


def test_each_signal_arrives_once_whether_it_is_sent_to_us_or_to_the_group():
    with watching() as watcher:
        witness = witness_of(watcher)
        for number in signal.SIGINT, signal.SIGQUIT, signal.SIGINT:
            for send, sent in (os.killpg, number), (os.kill, signal.SIGUSR1), (os.kill, number):
                send(watcher.pid, sent)
                assert int(watcher.stdout.readline()) == sent
        assert_passes_signals_on_and_ends_with_the_job(watcher)
        assert is_gone(witness)


@pytest.mark.parametrize("executable", ["/no/such/python", None])
def test_a_witness_that_cannot_start_costs_the_job_nothing(executable):
    with watching(f"sys.executable = {executable!r}") as watcher:
        assert_passes_signals_on_and_ends_with_the_job(watcher)


def test_a_witness_that_is_killed_swallows_no_signal():
    with watching() as watcher:
        witness_of(watcher).kill()
        assert_passes_signals_on_and_ends_with_the_job(watcher)


def test_the_witness_ends_with_a_watcher_that_is_killed():
    with watching() as watcher:
        witness = witness_of(watcher)
        watcher.kill()
        until(lambda: is_gone(witness))


def test_our_own_error_waits_for_the_job_and_the_handlers_are_put_back():
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyError), foreground([sys.executable, "-c", "exit(3)"], {}) as child:
        raise KeyError
    with pytest.raises(UserError, match="Cannot start"), foreground(["/no/such/job"], {}):
        pass
    assert (child.returncode, signal.getsignal(signal.SIGTERM)) == (3, before)
