import ast
import importlib
import multiprocessing
import multiprocessing.forkserver
import os
import re
import signal
import threading
import time
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from ddp_bench.base import _compat
from ddp_bench.base.location import PACKAGE_FOLDER
from tests.e2e.running import until

PACKAGE = PACKAGE_FOLDER
NAMES = [(owner, name) for owner, names in _compat.PRIVATE_NAMES.items() for name in names]


@pytest.fixture
def pin_thread(monkeypatch):
    """Lets torch start its real pin thread with no GPU; the copy itself does nothing."""
    for module, names in (
        (torch.accelerator, ("current_device_index", "set_device_index")),
        (torch.cuda, ("current_device", "set_device")),
    ):
        monkeypatch.setattr(module, "is_available", lambda: True)
        for name in names:
            monkeypatch.setattr(module, name, lambda *_: 0, raising=False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())


def example_of(owner, request):
    if " " not in owner:
        return importlib.import_module(owner)
    if owner == "a Lightning Trainer":
        return pytest.importorskip("lightning").Trainer(logger=False, accelerator="cpu")
    if "iterator" in owner:
        request.getfixturevalue("pin_thread")
        return iter(DataLoader([0], num_workers=1, pin_memory=True))
    return {
        "a DataLoader": lambda: DataLoader([0]),
        "a storage": lambda: torch.ones(1).untyped_storage(),
        "a tensor": lambda: torch.ones(1),
        "a resource tracker": resource_tracker.ResourceTracker,
        "a fork server": multiprocessing.forkserver.ForkServer,
        "a Process": multiprocessing.Process,
        "a Queue": multiprocessing.Queue,
        "an Event": multiprocessing.Event,
        "a RawValue": lambda: multiprocessing.RawValue("i"),
        "a Thread": threading.Thread,
    }[owner]()


@pytest.mark.parametrize(
    "owner",
    [
        pytest.param(owner, marks=[pytest.mark.slow] * ("Lightning" in owner))
        for owner in sorted({owner for owner, _ in NAMES})
    ],
)
def test_the_installed_libraries_have_each_private_name(owner, request):
    example = example_of(owner, request)
    missing = [name for of, name in NAMES if of == owner and not hasattr(example, name)]
    assert not missing, f"With torch {torch.__version__}, {owner} lacks {missing}: mend _compat.py"


def foreign_private_names(source, ours):
    """Private names that the source reads from other objects, imports, or spells in a string."""
    listed = {name for _, name in NAMES if name.startswith("_")}
    spelled = re.compile("|".join([*listed, r"torch(\.\w+)*\._[^_][\w.]*"]))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"_[^_].*", node.attr):
            own_object = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            if not own_object and (node.attr in listed or node.attr not in ours):
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                if re.match(r"(torch|multiprocessing|lightning)\b.*\._[^_]", path):
                    yield path
        elif isinstance(node, ast.Constant) and spelled.fullmatch(str(node.value)):
            yield node.value


def test_the_search_finds_each_way_to_use_a_private_name():
    source = (
        "from torch._C import x; import torch.utils.data._utils; loader._iterator; it._new; "
        "getattr(it, '_workers'); patch('torch.a._b'); self._workers; x._ours; x.__doc__"
    )
    assert len(list(foreign_private_names(source, {"_ours"}))) == 6


def test_private_names_are_used_nowhere_else_and_all_are_listed():
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py")}
    defined = re.findall(r"(?:def |class |self\.|^ *)(_\w+)", "\n".join(sources.values()), re.M)
    ours = {
        *defined,
        "_exit",
        "_getframe",
        "_current_frames",
        "_asdict",
        "_replace",
        "_fields",
        "_make",
        "_get_key_frame_indices",  # TorchCodec's, which the decoded cache's own tests hold
    }
    elsewhere = {
        f"{path.relative_to(PACKAGE)}: {name}"
        for path, source in sources.items()
        if path.name != "_compat.py"
        for name in foreign_private_names(source, ours)
    }
    assert not elsewhere, "Move these to _compat.py:\n" + "\n".join(sorted(elsewhere))
    used = set(foreign_private_names(sources[Path(_compat.__file__)], ours))
    unlisted = {name for name in used if name.startswith("_")} - {name for _, name in NAMES}
    assert not unlisted, "Add these to PRIVATE_NAMES"


class Hangs:
    """After the first batch of each worker. Its batches are too large for a pipe's buffer."""

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 10**6

    def __getitems__(self, indices):
        if indices[0] >= 2 * len(indices):
            (self.folder / f"hung-{os.getpid()}").touch()
            time.sleep(600)
        return [(torch.ones(3), bytes(2**20))]


def keep_sockets_in(folder, _worker):
    _compat.set_multiprocessing_tempdir(folder)


def resources():
    process = psutil.Process()
    return process.num_fds(), set(threading.enumerate()), set(process.children())


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("pin", [False, True])
def test_stopping_hung_workers_leaves_nothing_and_prints_nothing(pin, pin_thread, capfd, scratch):
    descriptors, threads, children = resources()
    start = partial(keep_sockets_in, scratch)
    iterator = iter(
        DataLoader(Hangs(scratch), 30_000, num_workers=2, pin_memory=pin, worker_init_fn=start)
    )
    pids = [worker.pid for worker in _compat.worker_processes(iterator)]
    batch = next(iterator)
    until(lambda: len(list(scratch.glob("hung-*"))) == 2)

    _compat.stop_iterator(iterator)
    _compat.stop_iterator(iterator)

    assert batch[0].sum() == 3
    del batch
    after = resources()
    assert after[0] <= descriptors and after[1] <= threads and after[2] <= children
    assert len(pids) == 2
    assert not [path for pid in pids for path in Path("/dev/shm").glob(f"torch_{pid}_*")]
    assert capfd.readouterr() == ("", "")


def test_healthy_workers_leave_by_themselves_within_the_grace():
    iterator = iter(DataLoader(range(100), num_workers=2))
    next(iterator)
    workers = _compat.worker_processes(iterator)
    _compat.stop_iterator(iterator, grace_s=60)
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_an_ignored_workers_death_raises_nothing_here():
    # Only its parent is told of a worker's death, and under forkserver we are not that.
    iterator = iter(DataLoader(range(100), num_workers=1, multiprocessing_context="fork"))
    _compat.ignore_worker_deaths(iterator)
    (worker,) = _compat.worker_processes(iterator)
    os.kill(worker.pid, signal.SIGKILL)
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    signal.raise_signal(signal.SIGCHLD)
    _compat.stop_iterator(iterator)
    assert worker.exitcode == -signal.SIGKILL
