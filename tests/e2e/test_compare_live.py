import json
import os
import subprocess
import sys

import pytest

from ddp_bench import compare
from ddp_bench.results.reports.comparison import comparison_markdown

pytestmark = pytest.mark.slow

FACTORY = """
import pathlib, time
from torch.utils.data import DataLoader
from project import cost

class Data:
    def __len__(self):
        return 16
    def __getitem__(self, index):
        time.sleep(cost.SECONDS)
        return index

def loader():
    assert pathlib.Path("untracked/data.txt").read_text() == "data"
    print("the factory speaks")
    return DataLoader(Data(), batch_size=2)
"""


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True)


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "repository"
    (folder / "lib/project").mkdir(parents=True)
    (folder / "lib/project/__init__.py").touch()
    (folder / "lib/project/cost.py").write_text("SECONDS = 0.005")
    (folder / "data.py").write_text(FACTORY)
    git(folder, "init", "-b", "main")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "base")
    (folder / "untracked").mkdir()
    (folder / "untracked/data.txt").write_text("data")
    return folder


def test_a_slower_working_tree_fails_the_gate(project):
    (project / "lib/project/cost.py").write_text("SECONDS = 0.02")
    before = git(project, "status", "--short", "--ignored", "--untracked-files=all")
    arguments = ["compare", "data.py:loader", "--base-ref", "main", "--budget", "200", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "ddp_bench", *arguments],
        cwd=project,
        env={
            **os.environ,
            "PYTHONPATH": f"{project}/lib:{os.environ['PYTHONPATH']}",
        },  # as if editable
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stderr
    result = json.loads(done.stdout)
    assert result["verdict"] == "regressed"
    assert result["interval"][0] < result["ratio"] < result["interval"][1] < 0.95
    assert git(project, "status", "--short", "--ignored", "--untracked-files=all") == before


def test_a_base_without_the_factory_never_passes(project, monkeypatch):
    (project / "added.py").write_text("def data():\n    return list(range(64))")
    monkeypatch.chdir(project)
    result = compare("added.py:data", base_ref="main")
    assert (result.verdict, result.passed) == ("incomparable", False)
    assert "no file added.py" in result.reason


def test_a_new_version_that_crashes_is_a_regression(tmp_path, forked_ranks):
    (tmp_path / "broken.py").write_text(
        "class Data:\n"
        "    def __len__(self): return 64\n"
        "    def __getitem__(self, index): raise OSError('bad file')\n"
    )
    result = compare("synthetic", f"{tmp_path}/broken.py:Data")
    assert (result.verdict, result.ratio) == ("regressed", None)
    assert "bad file" in result.reason


VERSIONS = """
import multiprocessing.util, random, time
import torch
from torch.utils.data import DataLoader, IterableDataset

class Data:
    def __init__(self, edit=lambda pixels: pixels):
        self.edit = edit
    def __len__(self):
        return 400
    def __getitem__(self, index):
        time.sleep(0.004)
        return self.edit(torch.rand(3, 4)), index

def slow_and_bgr(pixels):
    time.sleep(0.002)
    return pixels.flip(0)

def slow_to_stop(worker):
    multiprocessing.util.Finalize(None, time.sleep, (0.8,), exitpriority=0)

class Shards(IterableDataset):
    def __init__(self, stall_s):
        self.stall_s = stall_s
    def __iter__(self):
        for row in range(1200):
            time.sleep(0.001 + self.stall_s * (row == 1100))
            yield random.SystemRandom().random()

base = lambda: DataLoader(Data(), 4, num_workers=2)
edited = lambda: DataLoader(Data(slow_and_bgr), 4, num_workers=2)
stops_slowly = lambda: DataLoader(Data(), 4, num_workers=2, worker_init_fn=slow_to_stop)
stream = lambda: DataLoader(Shards(0.0), 8, num_workers=1)
stalls_late = lambda: DataLoader(Shards(1.5), 8, num_workers=1)
"""


def compared(folder, base, new, **flags):
    (file := folder / "versions.py").write_text(VERSIONS)
    return compare(f"{file}:{base}", f"{file}:{new}", budget=10, **flags)


def test_it_names_the_place_and_says_how_the_data_changed(tmp_path, forked_ranks):
    result = compared(tmp_path, "base", "edited", margin="90%", same_data=True)
    assert (result.verdict, result.data, result.passed) == ("equivalent", "changed", False)
    assert "batch 0, batch[0]" in result.data_note and "BGR" in result.data_note
    assert (result.stages[0].where, result.stages[0].base_s) == ("versions.py:16", 0)
    rate = result.cases[0].changes[0]
    assert rate.new / rate.base == pytest.approx(rate.ratio)
    assert "slower" in (summary := comparison_markdown(result)) and "which is new" in summary


def test_workers_that_are_slow_to_stop_are_seen(tmp_path, forked_ranks):
    result = compared(tmp_path, "base", "stops_slowly", same_data=True)
    assert (result.verdict, result.data) == ("regressed", "same")


def test_a_stall_late_in_an_unseeded_stream_is_seen(tmp_path, forked_ranks):
    result = compared(tmp_path, "stream", "stalls_late")
    assert (result.verdict, result.data) == ("regressed", "unknown")
    assert any("whole epoch" in note for note in result.notes)
