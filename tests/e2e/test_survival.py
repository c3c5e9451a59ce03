"""Failing trials, interruptions and small machines."""

import json
import shlex
import signal
import subprocess
from functools import partial
from pathlib import Path

import psutil
import pytest

import ddp_bench
from tests.e2e import running
from tests.e2e.running import FAULTS, PROGRAM, by_workers, finish, is_gone, start, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_observation_each")]
program, document = (partial(run, fork=True) for run in (running.program, running.document))

QUICK = "--batch-size", 4, "--model", "none"
SLOW = "--dataset", "synthetic:samples=64,shape=8,cpu=0,wait=10ms", "--gpus", 1, *QUICK


def test_each_failure_is_stored_with_its_own_cause_and_the_sweep_goes_on(tmp_path):
    flags = "--gpus", 2, "--batch-size", 4, "--step-time", "1ms", "--num-workers", "2-6"
    run = document("sweep", "--dataset", f"{FAULTS}:faulty", *flags, "--timeout", 4, cwd=tmp_path)
    trials = by_workers(run)
    assert trials[2]["reason"] == "rank 1: OSError: the disk is gone"
    assert "_by_workers" in trials[2]["detail"]
    assert "rank 1" in trials[3]["reason"]
    assert "worker" in trials[3]["reason"]
    assert trials[4]["status"] == "timeout"
    assert "rank 1 is stuck loading data, and the others wait" in trials[4]["reason"]
    assert "--- rank 0 ---" in trials[4]["detail"]
    assert "_by_workers" in trials[4]["detail"].split("rank 1, worker process 0")[1]
    assert "rank 1 was killed by SIGKILL" in trials[5]["reason"]
    assert trials[6]["status"] == "ok"
    assert all(trials[workers]["samples_per_s"] is None for workers in range(2, 6))


def test_running_out_of_something_names_the_remedy(tmp_path):
    flags = "--dataset", f"{FAULTS}:exhausted", "--gpus", 1, "--num-workers", "1-3", *QUICK
    trials = by_workers(document("sweep", *flags, cwd=tmp_path))
    assert "out of memory" in trials[1]["reason"]
    assert "smaller batch" in trials[2]["reason"]
    assert "ulimit -n" in trials[3]["reason"]


@pytest.mark.parametrize(
    ("factory", "ranks", "cause"), [("broken", 1, "KeyError: 'label'"), ("uneven", 2, "unequal")]
)
def test_an_error_that_every_setting_would_meet_stops_the_run(tmp_path, factory, ranks, cause):
    flags = "--dataset", f"{FAULTS}:{factory}", "--gpus", ranks, "--num-workers", "0-20"
    out, err = program("sweep", *flags, "--json", status=1, cwd=tmp_path)
    assert len(json.loads(out)["trials"]) <= 2
    assert cause in err.splitlines()[-1]


def test_what_spawn_cannot_pickle_is_explained(tmp_path):
    flags = "--dataset", f"{FAULTS}:unpicklable", "--gpus", 1, "--num-workers", 2, *QUICK
    assert "picklable" in by_workers(document("sweep", *flags, cwd=tmp_path))[2]["reason"]


def test_a_fork_servers_workers_start_with_their_imports_done_and_fail_as_forks_do(tmp_path):
    flags = "--dataset", f"{FAULTS}:served", "--gpus", 1, "--num-workers", "1-3", "--model", "none"
    name = tmp_path / "semaphore"
    trials = by_workers(document("sweep", *flags, "--timeout", 2, cwd=tmp_path, SEMAPHORE=name))
    assert not Path("/dev/shm", name.read_text().replace("/", "sem.")).exists()
    assert trials[1]["status"] == "ok", trials[1]["reason"]
    assert "_imported_before_the_fork" in trials[2]["detail"].split("worker process")[1]
    assert "out of memory" in trials[3]["reason"]


def test_a_slow_first_read_favours_no_setting(tmp_path):
    flags = "--dataset", f"{FAULTS}:slow_first_read", "--gpus", 1, "--num-workers", "0,1", *QUICK
    (tmp_path / "marks").mkdir()
    run = document("sweep", *flags, cwd=tmp_path, MARKS=tmp_path / "marks")
    for seen in by_workers(run)[0]["observations"]:
        assert seen["seconds"] < seen["samples"] * 0.011  # which every first read takes


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_sweep_loses_nothing_and_leaves_nothing(tmp_path, ending):
    fork = ending != signal.SIGKILL
    sweep = start(*PROGRAM, "sweep", *SLOW, "--num-workers", "2,4", cwd=tmp_path, fork=fork)
    stored = until(lambda: next(tmp_path.rglob("trials/00000.json"), None))
    parent = psutil.Process(sweep.pid)
    descendants = until(lambda: (all_ := parent.children(recursive=True))[1:] and all_)
    first = json.loads(stored.read_text())["observations"][0]
    sweep.send_signal(ending)
    until(lambda: all(map(is_gone, descendants)), seconds=5)
    _, err = finish(sweep, -ending if ending == signal.SIGKILL else 130)
    assert ending == signal.SIGKILL or "--resume" in err

    folder = stored.parents[1]
    assert not document("report", folder)["complete"]
    if ending == signal.SIGKILL:
        run = document("sweep", "--resume", folder)
        assert run["complete"]
        assert {0, 2, 4} <= by_workers(run).keys()
        assert run["trials"][0]["observations"][0] == first
        assert document("sweep", "--resume", folder)["trials"] == run["trials"]


def test_two_sweeps_at_once_keep_to_their_own_folders(tmp_path):
    command = *PROGRAM, "sweep", "--dataset", f"{FAULTS}:small", "--gpus", 1, *QUICK, "--json"
    both = [start(*command, "--num-workers", 0, cwd=tmp_path, fork=True) for _ in range(2)]
    runs = [json.loads(finish(sweep)[0]) for sweep in both]
    assert runs[0]["run_dir"] != runs[1]["run_dir"]
    assert [document("report", run["run_dir"], cwd=tmp_path) for run in runs] == runs


def on_a_small_disk(size, where, *commands, cwd):
    """Runs shell commands with a real file system of that size at `where`, for them alone."""
    private = "unshare", "--map-root-user", "--mount"
    mount = f"mount -t tmpfs -o size={size} tmpfs {shlex.quote(str(where))}"
    if subprocess.run([*private, "sh", "-c", mount], capture_output=True).returncode:
        pytest.skip("mounting needs user namespaces")
    return start(*private, "sh", "-c", "; ".join([mount, *commands]), cwd=cwd)


def test_with_a_64_mb_dev_shm_it_skips_what_cannot_fit(tmp_path):
    flags = "--dataset", "synthetic:samples=256", "--gpus", "1", "--model", "none", "--json"
    command = shlex.join([*PROGRAM, "sweep", *flags])
    run = json.loads(finish(on_a_small_disk("64m", "/dev/shm", command, cwd=tmp_path))[0])
    skipped = [trial for trial in run["trials"] if trial["settings"]["num_workers"]]
    assert skipped
    assert all(t["status"] == "skipped" and "--shm-size" in t["reason"] for t in skipped)
    assert run["recommendations"][0]["settings"]["num_workers"] == 0


def test_a_full_disk_keeps_the_trials_before_it(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    flags = "--dataset", f"{FAULTS}:small", "--gpus", "1", "--model", "none", "--num-workers", "0-9"
    sweep = shlex.join([*PROGRAM, "sweep", *flags, "--out", str(disk)])
    report = f"{shlex.join([*PROGRAM, 'report', '--json'])} {shlex.quote(str(disk))}/*/*"
    out, err = finish(on_a_small_disk("16k", disk, sweep, report, cwd=tmp_path))
    assert "No space left" in err
    assert "--resume" in err
    assert json.loads(out)["trials"][0]["status"] == "ok"


def test_200_trials_leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTES", str(notes := tmp_path / "notes"))
    # The notes are of each worker's parent, which for a what-if is not the rank.
    monkeypatch.setattr(
        "ddp_bench.trials.engine.what_ifs.try_changes", lambda diagnosis, *_: diagnosis
    )
    here = psutil.Process()
    before = here.num_fds(), set(here.children())
    run = ddp_bench.sweep(
        dataset=f"{FAULTS}:watched",
        gpus=1,
        model="none",
        num_workers=1,
        prefetch_factor="1-100",
        persistent_workers=[False, True],
        out=tmp_path,
    )
    assert sum(trial.status == "ok" and trial.role == "candidate" for trial in run.trials) == 200
    assert set(here.children()) <= before[1]
    assert here.num_fds() <= before[0] + 4  # matplotlib keeps its fonts open
    rows = [list(map(int, line.split())) for line in notes.read_text().splitlines()]
    pids = {str(pid) for row in rows for pid in row[4:]}
    assert not [
        path for path in Path("/dev/shm").glob("torch_*") if path.name.split("_")[1] in pids
    ]
    early, late = (list(map(min, zip(*part, strict=True))) for part in (rows[10:40], rows[-30:]))
    assert late[0] <= early[0] + 2  # the rank may be caught opening a pipe
    assert (late[1], late[3]) == (early[1], early[3])
    assert late[2] - early[2] < 5 * 2**20


def test_a_trial_that_fills_the_machine_is_stopped(tmp_path):
    flags = "--dataset", f"{FAULTS}:greedy", "--gpus", "1", "--model", "none", "--num-workers", "1"
    command = shlex.join([*PROGRAM, "sweep", *flags, "--json"])
    sweep = on_a_small_disk("64m", "/dev/shm", command, cwd=tmp_path)
    assert "Stopped with only" in by_workers(json.loads(finish(sweep)[0]))[1]["reason"]


def test_it_warns_of_what_workers_do_and_lends_them_no_open_file(tmp_path):
    datasets = "--dataset", f"{FAULTS}:meddling", "--dataset", f"{FAULTS}:Lazy"
    run = document("sweep", *datasets, "--gpus", 1, "--num-workers", 2, *QUICK, cwd=tmp_path)
    kinds = {warning["kind"] for warning in run["warnings"]}
    assert "thread_pools" in kinds
    assert ("affinity" in kinds) == (len(psutil.Process().cpu_affinity()) > 1)
    assert {trial["status"] for trial in run["trials"]} == {"ok"}
