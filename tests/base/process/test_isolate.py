import os
import subprocess
import sys
import time

import psutil
import pytest

from ddp_bench.base.process.isolate import run_isolated


@pytest.fixture
def delays():
    """How long each of the next forks takes to come to life."""
    seconds = []
    os.register_at_fork(
        after_in_child=lambda: seconds and time.sleep(seconds[0]),
        after_in_parent=lambda: seconds and seconds.pop(0),
    )
    yield seconds
    seconds.clear()


@pytest.mark.parametrize("seconds", [[600], [1, 1, 1]], ids=["stuck once", "always slow"])
def test_a_fork_that_does_not_come_to_life_is_made_again(delays, seconds):
    before = psutil.Process().children()
    delays += seconds
    assert run_isolated(lambda: 7, timeout_s=20) == 7
    assert not set(psutil.Process().children()) - set(before)


LEAVES_A_SEMAPHORE = """
import multiprocessing, os
from ddp_bench.base.process.isolate import run_isolated

def semaphore_file():
    global lock
    lock = multiprocessing.get_context("spawn").Lock()
    path = "/dev/shm/sem." + lock._semlock.name[1:]
    return path, os.path.exists(path)

path, existed = run_isolated(semaphore_file, timeout_s=60)
print(existed, os.path.exists(path))
"""


@pytest.mark.slow
def test_a_forks_named_semaphores_go_with_it():
    # A new interpreter, since a fork of this one may inherit a resource tracker.
    printed = subprocess.check_output([sys.executable, "-c", LEAVES_A_SEMAPHORE], text=True)
    assert printed.split() == ["True", "False"]
