"""The recipes in examples/, run as the manual says."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from ddp_bench.results.store.runs import load_run, runs_in
from tests.e2e.running import ROOT, finish, program, start

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def stored(folder):
    (path,) = runs_in(folder / "results")
    return load_run(path)


def workers_in(out):
    return int(re.search(r"Trained with num_workers=(\d+)", out)[1])


@pytest.mark.parametrize("script", ["lightning_job.py", "accelerate_job.py"])
def test_a_framework_trains_with_the_tuned_workers(script, tmp_path):
    out, _ = finish(start(sys.executable, EXAMPLES / script, cwd=tmp_path))
    assert workers_in(out) > 1


def test_the_trainer_is_tuned_and_its_padding_is_reported(tmp_path):
    out, said = program("run", "--", sys.executable, EXAMPLES / "trainer_job.py", cwd=tmp_path)
    run = stored(tmp_path)
    assert workers_in(out) == run.trials[-1].settings.num_workers > 0
    assert 0.6 < run.trials[-1].padding < 0.85
    assert "tokens/s with" in " ".join(said.split())
    assert {"group_by_length", "pack"} <= {each.kind for each in run.diagnoses[0].what_ifs}


def test_the_streaming_job_is_told_where_it_waits(tmp_path):
    program("run", "--", sys.executable, script := EXAMPLES / "streaming_job.py", cwd=tmp_path)
    (found,) = stored(tmp_path).diagnoses
    assert found.cause == "io"
    assert "object store" in script.read_text().splitlines()[int(found.where.split(":")[1]) - 1]


def test_the_remote_job_gets_more_workers_as_it_trains(tmp_path):
    program("run", "--tune", "--", sys.executable, EXAMPLES / "remote_job.py", cwd=tmp_path)
    assert max(trial.settings.num_workers for trial in stored(tmp_path).trials) > 2


@pytest.mark.skipif(sys.version_info < (3, 11), reason="TorchCodec needs Python 3.11")
def test_the_video_job_is_served_from_the_cache(tmp_path):
    make = ["ffmpeg", "-v", "error", "-f", "lavfi", "-i", "testsrc2=128x128:d=1"]
    subprocess.run([*make, "-pix_fmt", "yuv420p", video := tmp_path / "a.mp4"], check=True)
    os.utime(video, (time.time() - 60,) * 2)
    command = sys.executable, EXAMPLES / "video_job.py", tmp_path
    program("run", "--tune", "--decoded-cache", "50MB", "--", *command, cwd=tmp_path)
    assert stored(tmp_path).decoded_cache.hits > 0


def test_the_workflow_fails_a_slower_commit_and_writes_a_summary(tmp_path):
    workflow = yaml.safe_load((EXAMPLES / "pull-request-gate.yml").read_text())
    data = Path(shutil.copy(EXAMPLES / "data.py", tmp_path))
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "base"]):
        subprocess.run([*git, *arguments], check=True)
    data.write_text(data.read_text().replace("0.002", "0.006"))
    line, summary = workflow["jobs"]["compare"]["steps"][-1]["run"], tmp_path / "summary.md"
    variables = {"PATH": PATH, "BASE": "HEAD", "GITHUB_STEP_SUMMARY": summary}
    finish(start("bash", "-eo", "pipefail", "-c", line, cwd=tmp_path, **variables), status=1)
    assert "slower" in summary.read_text()


def unused_job_id():
    """The script takes its port from the job's id."""
    for job_id in range(os.getpid() % 9000, 10_000):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", 20_000 + job_id)):
                return job_id
    raise AssertionError("no port is free")


def test_the_slurm_script_watches_a_job_under_its_name(tmp_path):
    """Slurm's two programs are stand-ins that run one task on this machine."""
    for name, body in {"srun": 'shift; exec "$@"', "scontrol": "echo 127.0.0.1"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_NODELIST": "here", "CPUS_PER_TASK": 2, "NNODES": 1, "GPUS_PER_NODE": 1}
    slurm |= {"JOB_ID": unused_job_id(), "JOB_NAME": "speech"}
    variables = {f"SLURM_{name}": value for name, value in slurm.items()}
    job = "--local-addr=127.0.0.1", EXAMPLES / "streaming_job.py"
    path = f"{tmp_path}{os.pathsep}{PATH}"
    finish(start("bash", EXAMPLES / "train.slurm", *job, cwd=tmp_path, PATH=path, **variables))
    assert "speech" in program("report", tmp_path / "results", fork=True)[0]
