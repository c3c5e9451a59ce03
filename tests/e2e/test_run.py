"""`ddp-bench run` around real jobs and launchers."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from bench.common.ports import free_port
from ddp_bench.results.reports.text import render_run
from ddp_bench.results.store.runs import load_run, runs_in
from tests.e2e.running import until

pytestmark = pytest.mark.slow

JOBS = Path(__file__).with_name("watched")
PYTHON = sys.executable
RUN = [PYTHON, "-m", "ddp_bench", "run"]


def environment(*paths, **more):
    path = os.pathsep.join(map(str, [*paths, os.environ["PYTHONPATH"], JOBS]))
    return (
        os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"} | more
    )


def launch(folder, *command, env=None, **options):
    return subprocess.run(
        command, cwd=folder, env=env or environment(), text=True, capture_output=True, **options
    )


def watch(folder, *arguments, **options):
    done = launch(folder, *RUN, *arguments, **options)
    assert done.returncode == 0 and "stopped watching" not in done.stderr, done.stderr
    return stored(folder)


def stored(folder):
    (path,) = runs_in(folder / "results")
    return load_run(path)


def line(script, mark):
    lines = (JOBS / script).read_text().splitlines()
    return f"{script}:{next(n for n, text in enumerate(lines, 1) if text.endswith(f'# {mark}'))}"


def counts(run):
    """By loader: its purpose, its ranks, and the samples that they took."""
    purposes = {history.loader: history.purpose for history in run.loaders}
    return {
        t.loader: (purposes[t.loader], t.world_size, t.observations[0].samples) for t in run.trials
    }


def test_every_kind_of_loader_is_counted_and_the_job_is_unchanged(tmp_path):
    alone = launch(tmp_path, PYTHON, "-m", "loops", input="typed")
    watched = launch(tmp_path, *RUN, "--", PYTHON, "-m", "loops", input="typed")
    assert alone.stdout.endswith("typed\n"), alone.stderr
    assert (watched.returncode, watched.stdout) == (7, alone.stdout), watched.stderr
    assert "Traceback" not in watched.stderr and "stopped watching" not in watched.stderr

    run, helper = stored(tmp_path), line("loops.py", "helper")
    assert counts(run) == {
        helper: ("training", 1, 244),
        f"{helper}#2": ("validation", 1, 40),
        line("loops.py", "endless"): ("training", 1, 80),
        line("loops.py", "stream"): ("training", 1, 84),
        line("loops.py", "rebuilt"): ("training", 1, 80),
        line("loops.py", "stateful"): ("training", 1, 40),
    }
    assert run.command == "run" and run.complete and run.loaders[0].paused_s > 1
    assert {(trial.gpu_utilization, trial.ceiling_share) for trial in run.trials} == {(None, None)}
    assert all(trial.bottleneck for trial in run.trials if trial.observations[0].batches >= 8)
    labels = [history.label for history in run.loaders if history.loader.startswith(helper)]
    assert labels == [line("loops.py", "main"), line("loops.py", "validation")]
    assert labels[0] in watched.stderr
    assert "Samples/s over time" in Path(run.run_dir, "report.html").read_text()


def test_steps_ends_all_spawned_ranks_and_the_straggler_is_named(tmp_path):
    run = watch(tmp_path, "--steps=20", "--", PYTHON, JOBS / "ranks.py", tmp_path / "store")
    (trial,), (pick,) = run.trials, run.recommendations
    assert list(counts(run).values()) == [("training", 2, 80)]
    assert (trial.bottleneck, trial.straggler_rank) == ("straggler", 1)
    assert trial.data_wait_by_rank[1] > trial.data_wait_by_rank[0]
    assert pick.predicted and pick.settings.num_workers > 0 and pick.loader == trial.loader
    assert "(predicted)" in render_run(run)


def test_lightning(tmp_path):
    script = "with_lightning.py"
    seen = counts(
        watch(tmp_path, PYTHON, JOBS / script, env=environment(MASTER_PORT=str(free_port())))
    )
    assert set(seen) == {line(script, "training"), line(script, "validation")}
    assert seen[line(script, "training")] == ("training", 2, 192)
    assert seen[line(script, "validation")][:2] == ("validation", 2)


def test_trainer_and_accelerate(tmp_path):
    script = "with_trainer.py"
    accelerate = [PYTHON, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"]
    assert counts(watch(tmp_path, *accelerate, JOBS / script)) == {
        line(script, "trainer"): ("training", 1, 192),
        line(script, "trainer") + "#2": ("validation", 1, 96),
        line(script, "prepared"): ("training", 1, 40),
    }


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra 1.3 does not start there")
def test_a_hydra_job_can_be_read_while_it_runs_and_survives_its_watcher(tmp_path):
    config = ["+loader._target_=torch.utils.data.DataLoader", "hydra.job.chdir=true"]
    command = [*RUN, PYTHON, JOBS / "with_hydra.py", *config]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=environment(TMPDIR=str(tmp_path)),
        stderr=subprocess.PIPE,
        text=True,
    ) as watcher:
        until(lambda: runs_in(tmp_path / "results") or watcher.poll() is not None)
        (job,) = [p for p in psutil.Process(watcher.pid).children() if "-I" not in p.cmdline()]
        try:
            watcher.kill()
            watcher.wait()
            said = next(text for text in watcher.stderr if "stopped watching" in text)
            assert "Training goes on" in said and job.status() != psutil.STATUS_ZOMBIE
        finally:
            job.kill()
    run = stored(tmp_path)
    assert run.trials[0].loader.startswith("with_hydra.py:") and run.trials[0].samples_per_s
    assert "still running, or was killed" in render_run(run)


COUNTS_SIGNALS = """
import os, signal, sys, time
for number in signal.SIGINT, signal.SIGUSR1:
    signal.signal(number, lambda number, frame: os.write(1, b"%d\\n" % number))
import sitecustomize
print(sitecustomize.MINE, any(name.startswith("ddp_bench") for name in sys.modules), flush=True)
time.sleep(200)
"""


def test_each_signal_arrives_once_and_a_process_without_torch_is_left_alone(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 'mine'")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*RUN, PYTHON, "-c", COUNTS_SIGNALS],
        cwd=tmp_path,
        env=environment(tmp_path),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    ) as watcher:
        assert watcher.stdout.readline() == "mine False\n"
        watcher.send_signal(signal.SIGUSR1)
        assert int(watcher.stdout.readline()) == signal.SIGUSR1
        os.killpg(watcher.pid, signal.SIGINT)  # as Ctrl-C does
        assert int(watcher.stdout.readline()) == signal.SIGINT
        time.sleep(0.5)
        watcher.terminate()
        output, errors = watcher.communicate()
    assert (watcher.returncode, output) == (-signal.SIGTERM, "")
    assert "saw no loader" in errors and not (tmp_path / "results").exists()


def test_a_job_that_is_only_watched_does_not_import_pydantic(tmp_path):
    script = "import sys, torch\nlist(torch.utils.data.DataLoader(range(9)))\n"
    (trial,) = watch(tmp_path, PYTHON, "-c", script + "assert 'pydantic' not in sys.modules").trials
    assert trial.settings.num_workers == 0


def test_a_job_that_is_killed_at_once_is_not_said_to_have_had_no_loader(tmp_path):
    script = "import os, torch\nfor n in torch.utils.data.DataLoader(range(9)): n and os._exit(3)"
    done = launch(tmp_path, *RUN, PYTHON, "-c", script)
    assert done.returncode == 3 and "ended after batch 2" in done.stderr


def test_a_python_that_lacks_ddp_bench_is_named(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("import torch.utils")
    (tmp_path / "torch/utils.py").touch()
    script = "import sys; sys.modules['ddp_bench'] = None; import torch; print('trained')"
    done = launch(tmp_path, *RUN, PYTHON, "-c", script)
    assert (done.returncode, done.stdout) == (0, "trained\n")
    assert f"{PYTHON} could not load ddp_bench" in done.stderr
