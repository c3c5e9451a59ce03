"""`compare` and `audit` on a user's own command."""

import json
import shutil
import socket
import sys
from pathlib import Path

import psutil
import pytest

from ddp_bench import audit
from ddp_bench.base.errors import UserError
from ddp_bench.commands.cli.main import run
from tests.e2e.running import ENVIRONMENT, program, until
from tests.e2e.test_compare_live import git

pytestmark = pytest.mark.slow
JOB = Path(__file__).with_name("takeover_job.py")


def line_of(text):
    return next(n for n, line in enumerate(JOB.read_text().splitlines(), 1) if text in line)


def running_in(folder):
    found = psutil.process_iter(["environ"], ad_value={})
    return [
        each for each in found if str(folder) in (each.info["environ"] or {}).get("CHECKPOINT", "")
    ]


def test_two_versions_of_a_script_that_fixes_its_port(tmp_path):
    (project := tmp_path / "project").mkdir()
    script = Path(shutil.copy(JOB, project / "train.py"))
    git(project, "init", "-b", "main")
    git(project, "add", ".")
    git(project, "commit", "-m", "base")
    script.write_text("\n\n" + JOB.read_text().replace("= 0.005", "= 0.03"))
    flags = "--base-ref", "main", "--budget", 1, "--json"
    with socket.create_server(("127.0.0.1", 0)) as taken:  # so neither version can really use it
        env = {"PORT": taken.getsockname()[1], "CHECKPOINT": tmp_path / "checkpoint"}
        command = sys.executable, script, "spawned"
        out, _ = program("compare", *flags, "--", *command, cwd=project, status=1, **env)
    result, line = json.loads(out), line_of("sampler=Distributed")
    assert (result["verdict"], result["ratio"] < 0.6) == ("regressed", True)
    assert "2 ranks" in result["cases"][0]["name"]
    assert f"train.py:{line + 2} (train.py:{line} in the base)" in " ".join(result["notes"])
    until(lambda: not running_in(tmp_path))
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize(
    ("launcher", "job", "built_by"),
    [
        (
            "-m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node 2",
            "plain",
            "sampler=",
        ),
        ("", "with_lightning", "first = "),  # its sanity check comes first, and it adds the sampler
    ],
    ids=["torchrun", "lightning"],
)
def test_the_training_loader_is_audited(launcher, job, built_by, tmp_path, monkeypatch):
    for name, value in {**ENVIRONMENT, "CHECKPOINT": str(tmp_path / "checkpoint")}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    found = audit(command=[sys.executable, *launcher.split(), JOB, job])
    assert (found.dataset, found.steps_by_rank) == (f"{JOB.name}:{line_of(built_by)}", (5, 5))
    assert [finding.kind for finding in found.findings] == ["padding"]
    monkeypatch.delenv("CHECKPOINT")
    until(lambda: not running_in(tmp_path))
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-program"], "could not be run"),
        ([sys.executable, "-c", "import missing"], "status 1 .*No module named 'missing'"),
        ([sys.executable, "-c", "pass"], "No Python process of the command imported torch"),
    ],
)
def test_a_command_that_gives_no_loader_is_bad_input(command, message):
    with pytest.raises(UserError, match=message):
        audit(command=command)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare -- python train.py", "--base-ref main -- python"),
        ("compare --base-ref main --gpus 2 -- python train.py", "sets its own --gpus"),
        ("audit --loader train.py -- python train.py", "--loader"),
        ("audit --loader train.py:3", "add -- and the command"),
        ("audit --", "Nothing follows --"),
    ],
)
def test_flags_that_do_not_fit_a_command(line, message, capsys):
    assert run(line.split()) == 2
    assert message in capsys.readouterr().err
