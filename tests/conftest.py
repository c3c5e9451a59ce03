import gc
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
os.environ["OMP_WAIT_POLICY"] = "passive"  # or torch's idle threads spin, beside other tests

# On Python 3.14 a script's fork server imports the script, and so torch. pytest is no such script.
multiprocessing.set_forkserver_preload(["torch"])


def end_started_programs():
    """Also those of a test or fixture that failed, timed out or was interrupted."""
    running = sys.modules.get("tests.e2e.running")  # importing it would import torch
    while running and running.STARTED:
        running.end_tree(running.STARTED.pop())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import stays for good, so no garbage collection needs to walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_teardown():
    end_started_programs()


def pytest_sessionfinish():
    end_started_programs()


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """No test reads or writes the user's cache folder, and programs run this checkout."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", f"{ROOT}:{ROOT}/tests/site", prepend=os.pathsep)
        yield


@pytest.fixture
def scratch():
    """A folder whose path is short enough for a socket's, which pytest's own may not be."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def store():
    """A TCPStore that listens on loopback only."""
    import torch

    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    libuv = torch.__version__ >= "2.8"  # in older versions it takes no descriptor
    return torch.distributed.TCPStore(
        *address,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=libuv,
    )


@pytest.fixture
def forks():
    """Workers are forked, as they are by default before Python 3.14. For a dataset that cannot be
    pickled, or a job that is over before a fork server could have started."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(chosen, force=True)


@pytest.fixture
def forked_ranks(monkeypatch):
    """The Python programs that this process starts are forks: see e2e/forking.py."""
    from tests.e2e.forking import ForkingPopen

    monkeypatch.setattr(subprocess.Popen, "_execute_child", ForkingPopen._execute_child)


@pytest.fixture
def few_workers(monkeypatch):
    """A dataset that sleeps is best read by dozens, and each takes a tenth of a second to fork."""
    monkeypatch.setattr("ddp_bench.analysis.search.space._FEW_WORKERS", 3)


@pytest.fixture
def one_observation_each(monkeypatch):
    """Further ones only sharpen the figures. Forked programs see this."""
    monkeypatch.setattr("ddp_bench.analysis.search.race.MOST_OBSERVATIONS", 1)
    monkeypatch.setattr("ddp_bench.trials.engine.what_ifs._WINDOW_S", 0.2)
