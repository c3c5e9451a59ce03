import json
import os
import subprocess
import sys

import pytest

from ddp_bench import compare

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
