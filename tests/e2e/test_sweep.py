import csv
import json
import re
import sys
from pathlib import Path

import pytest
from PIL import Image
from torch.utils.data import DataLoader

import ddp_bench
from tests.e2e.running import FAULTS, by_workers, document, finish, program, start

pytestmark = pytest.mark.slow
WAITING = "synthetic:samples=96,shape=8,cpu=0,wait=3ms"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    out = tmp_path_factory.mktemp("results")
    flags = "--gpus", "1,2", "--batch-size", 4, "--step-time", "5ms", "--num_workers", "3"
    more = "--persistent-workers", "yes", "--pin-memory", "true,false", "--out", out
    return out, document("sweep", "--dataset", WAITING, *flags, *more, SECRET_TOKEN="hunter2")


def test_every_trial_has_figures_and_valid_settings(swept):
    _, run = swept
    assert run["complete"]
    assert run["replicas_agree"]
    assert len({json.dumps([t["world_size"], t["settings"]]) for t in run["trials"]}) == len(
        run["trials"]
    )
    for trial in run["trials"]:
        DataLoader([], **trial["settings"])
        assert trial["status"] == "ok"
        assert trial["interval"][0] <= trial["samples_per_s"] <= trial["interval"][1]
        assert trial["samples_per_s"] <= trial["world_size"] * 4 / 0.005  # the step's own rate
        assert len(trial["data_wait_by_rank"]) == trial["world_size"]
        assert (trial["utilization_source"], trial["nvml_utilization"]) == ("emulated", None)
        assert trial["peak_memory_bytes"] > 0
        assert not trial["settings"]["pin_memory"]
        assert trial["role"] == (
            "candidate" if trial["settings"]["num_workers"] == 3 else "baseline"
        )
    assert "pin_memory" in [warning["kind"] for warning in run["warnings"]]
    assert [pick["world_size"] for pick in run["recommendations"]] == [1, 2]


def test_the_stored_run_is_what_was_printed(swept):
    out, run = swept
    assert document("report", run["run_dir"]) == run
    assert document("recommend", "--out", out)["recommendations"] == run["recommendations"]
    table, _ = program("report", run["run_dir"])
    assert max(map(len, table.splitlines())) <= 100
    rows = list(
        csv.DictReader(program("report", run["run_dir"], "--format", "csv")[0].splitlines())
    )
    assert len(rows) == len(run["trials"])
    assert {file.name for file in Path(run["run_dir"]).iterdir()} == {"run.json", "report.html"}
    assert "hunter2" not in Path(run["run_dir"], "run.json").read_text()


@pytest.mark.usefixtures("one_observation_each")
def test_samples_are_counted_in_any_batch_and_unsafe_streams_are_named(tmp_path):
    names = "ragged", "unbatched", "stream", "endless", "unsharded", "dropping"
    run = ddp_bench.sweep(
        dataset=[f"{FAULTS}:{name}" for name in names],
        gpus=1,
        batch_size=8,
        model="none",
        num_workers=[0, 2],
        out=tmp_path,
    )
    trials = {(t.dataset.split(":")[1], t.settings.num_workers): t for t in run.trials}
    for name in ("ragged", "unbatched", "stream"):
        for workers in (0, 2):
            assert {seen.samples for seen in trials[name, workers].observations} == {50}
    assert trials["endless", 2].samples_per_s > 0
    assert trials["unsharded", 2].status == trials["dropping", 2].status == "unsafe"
    assert "32 samples, against 40" in trials["dropping", 2].reason
    picks = {pick.dataset.split(":")[1]: pick.settings.num_workers for pick in run.recommendations}
    assert picks["unsharded"] < 2 > picks["dropping"]


@pytest.mark.usefixtures("one_observation_each")
def test_an_untidy_image_folder_read_cold(tmp_path):
    for number in range(12):
        (folder := tmp_path / "photos" / f"class {number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 48)).save(folder / f"{number}.JPG")
    (folder / "empty.jpg").touch()
    flags = "--gpus", 1, "--batch-size", 4, "--num-workers", 1, "--page-cache", "cold"
    flags += "--model", "none"
    run = document("sweep", "--dataset", "photos", *flags, cwd=tmp_path, fork=True)
    assert {(trial["status"], trial["page_cache"]) for trial in run["trials"]} == {("ok", "cold")}
    warnings = {warning["kind"]: warning["message"] for warning in run["warnings"]}
    assert "empty.jpg" in warnings["bad_images"]
    assert "other jobs" in warnings["cold"]


@pytest.mark.usefixtures("one_observation_each")
def test_strategies_are_compared_and_kept_out_of_the_recommendation(tmp_path):
    flags = "--accumulation", "1,2", "--env", "NCCL_ALGO=Ring", "--env", "NCCL_ALGO=Tree"
    sizes = "--gpus", 1, "--batch-size", 16, "--num-workers", 0, "--step-time", "2ms"
    run = document("sweep", "--dataset", WAITING, *flags, *sizes, "--out", tmp_path, fork=True)
    assert [row["global_batch_size"] for row in run["strategies"]] == [16, 32, 16, 32]
    assert run["strategies"][1]["learning_rate"] == pytest.approx(0.1 * 32 / 256)
    (pick,) = run["recommendations"]
    assert "accumulation" not in pick["settings"]


def test_tune_from_the_shell(tmp_path, few_workers):
    flags = "--gpus", 2, "--batch-size", 4, "--step-time", "5ms", "--prefetch-factor", 3
    run = document("tune", "--dataset", WAITING, *flags, "--out", tmp_path, fork=True)
    (pick,) = run["recommendations"]
    assert pick["settings"]["prefetch_factor"] == 3
    assert by_workers(run)[pick["settings"]["num_workers"]]["status"] == "ok"
    assert run["diagnoses"][0]["ceiling_samples_per_s"] == pytest.approx(2 * 4 / 0.005)
    assert document("recommend", "--out", tmp_path)["recommendations"] == [pick]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sweep --num-workers many", "--num-workers"),
        ("sweep --wrokers 2", "--wrokers"),
        ("sweep --dataset nowhere", "no folder"),
        ("sweep --dataset missing.py:build", "missing.py"),
        ("sweep --gpus 100000", "1,024"),
        ("sweep --gpus 1024", "memory"),
        ("sweep --precision fp16", "emulated"),
        ("sweep --resume nowhere", "not a stored run"),
        (f"sweep --gpus 1 --dataset {FAULTS}:empty", "is empty"),
        (f"tune --gpus 1 --dataset {FAULTS}:too_small", "smaller than one batch"),
        ("tune --num-workers 1,2", "one value"),
        ("recommend", "run sweep or tune"),
        ("audit", "--dataset"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_run(tmp_path, arguments, cause):
    out, err = program(*arguments.split(), status=2, cwd=tmp_path, fork=True)
    assert cause in err.splitlines()[-1]
    assert not out
    assert "Traceback" not in err
    assert not list(tmp_path.rglob("run.json"))


def test_help_needs_no_torch():
    _, imports = finish(start(sys.executable, "-X", "importtime", "-m", "ddp_bench", "sweep", "-h"))
    assert "typer" in imports
    assert "torch" not in imports


def test_verbose_logs_each_trial(tmp_path, one_observation_each):
    flags = "--dataset", "synthetic:samples=64,shape=3x8x8", "--batch-size", 4, "--gpus", 1
    grid = "--num-workers", 1, "--model", "none", "--out", tmp_path
    _, log = program("sweep", "--verbose", *flags, *grid, fork=True)
    assert re.search(
        r"running num_workers=1.*num_workers=1[^\n]* is ok: [\d.]+ samples/s", log, re.S
    )
