"""What commits 017d45f and 7a92f5a released. It may gain names, but these must keep working."""

import inspect
import json
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
import typer
from pydantic import BaseModel

import ddp_bench
from ddp_bench.base.records.audit import Audit, Kind
from ddp_bench.base.records.comparison import Comparison, Verdict
from ddp_bench.base.records.options import Options
from ddp_bench.base.records.run import Run
from ddp_bench.commands.cli.app import app
from ddp_bench.commands.cli.main import run
from ddp_bench.results.store import cache
from ddp_bench.results.store.runs import load_run

STORED = Path(__file__).parent / "results/store/format-1"
H100 = STORED / "h100-default-sweep.json"
TUNED = STORED / "tuned-run.json"

SIGNATURES = {
    "audit": "loader=None, *, group=None, dataset=None, gpus=None, batch_size=None, "
    "num_workers=None, timeout=None",
    "autotune": "data, *, step=None, step_time=None, restore=(), budget=60.0, max_memory=None, "
    "group=None, cache=True, **loader_kwargs",
    "compare": "*targets, dataset=(), base_ref=None, gpus=None, margin=0.05, strict=False, "
    "budget=None, timeout=None, batch_size=None, global_batch_size=None, num_workers=None, "
    "prefetch_factor=None, persistent_workers=None, pin_memory=None, model=None, step=None, "
    "step_time=None, emulate=None",
    "sweep": "*, resume=None, **flags",
    "samplers.DistributedBlockSampler": "dataset, num_replicas=None, rank=None, shuffle=False, "
    "seed=0, drop_last=False, *, block_size=None",
    "samplers.DistributedBucketSampler": "lengths, batch_size, num_replicas=None, rank=None, "
    "shuffle=True, seed=0, drop_last=False, *, pool_steps=100",
    "samplers.DistributedExactSampler": "dataset, num_replicas=None, rank=None, shuffle=False, "
    "seed=0",
    "samplers.DistributedWeightedSampler": "weights, num_samples=None, replacement=True, *, "
    "num_replicas=None, rank=None, seed=0",
    "samplers.sum_over_ranks": "*values, group=None",
    "integrations.tune_for_accelerate": "loader, accelerator, **arguments",
    "integrations.tune_for_lightning": "loader, trainer, **arguments",
    "integrations.tune_trainer": "trainer, **arguments",
    "adaptive": "loader, max_memory=None",
}

LOADER = "batch-size global-batch-size num-workers prefetch-factor persistent-workers pin-memory"
MEASURING = f"dataset {LOADER} gpus model step step-time emulate budget timeout"
SWEEP_OPTIONS = (
    f"{MEASURING} page-cache allow-busy-gpus precision accumulation comm-hook "
    "find-unused-parameters barrier parallel sampler env learning-rate"
)
FLAGS = {
    "sweep": f"{SWEEP_OPTIONS} config out resume json",
    "tune": f"{MEASURING} page-cache allow-busy-gpus config out json",
    "recommend": "dataset gpus out json",
    "compare": f"{MEASURING} base-ref margin strict format json",
    "audit": "dataset gpus batch-size num-workers timeout json",
    "report": "format output json",
    "run": "out tune steps",
}
LATER_FLAGS = {
    "sweep": "pipeline step-cpu",
    "tune": "step-cpu",
    "compare": "loader step-cpu",
    "audit": "loader",
}

# Each record, by its path from the document that holds it.
FIELDS = {
    "Run": "format command run_dir created complete seconds options machine nodes slowest_node "
    "software replicas_agree trials recommendations scaling strategies diagnoses warnings",
    "Run.machine": "cpu cores memory_bytes shm_bytes gpus",
    "Run.machine.gpus": "name memory_bytes",
    "Run.software": "versions environment",
    "Run.warnings": "kind message",
    "Run.trials": "dataset world_size batch_size step variant role settings page_cache status "
    "reason detail finished samples_per_s interval data_wait data_wait_by_rank epoch_start_s "
    "batch_wait_s cpu_cores loader_load gpu_utilization utilization_source nvml_utilization "
    "peak_memory_bytes peak_shm_bytes gpu_memory_bytes all_reduce_s bottleneck straggler_rank "
    "observations timeline",
    "Run.trials.settings": "num_workers pin_memory persistent_workers prefetch_factor",
    "Run.trials.variant": "precision accumulation comm_hook find_unused_parameters barrier "
    "batch_size parallel sampler env",
    "Run.trials.batch_wait_s": "p50 p90 p99",
    "Run.trials.timeline": "arrived_s stepped_s",
    "Run.trials.observations": "whole batches samples seconds steady_batch_s start_s cpu_s "
    "epoch_samples epoch_s wait_s step_s busy_s wait_histogram loader_load other_cores pss_bytes "
    "shm_bytes gpu_memory_bytes nvml_utilization all_reduce_s",
    "Run.recommendations": "dataset world_size batch_size step settings samples_per_s "
    "gain_over_default gain_over_rule rule_workers",
    "Run.scaling": "dataset points stops_after loader_bound",
    "Run.scaling.points": "world_size samples_per_s speedup efficiency",
    "Run.strategies": "dataset world_size step variant samples_per_s interval relative speedup "
    "efficiency all_reduce_s peak_memory_bytes gpu_memory_bytes global_batch_size learning_rate",
    "Run.diagnoses": "dataset world_size bottleneck ceiling_samples_per_s breakdown "
    "predicted_cores_per_gpu predicted_samples_per_s_by_cores findings remedies",
    "Run.diagnoses.breakdown": "stages slowest median_sample_s",
    "Run.diagnoses.breakdown.stages": "name seconds_per_sample share",
    "Run.diagnoses.breakdown.slowest": "sample seconds",
    "Audit": "format dataset world_size num_workers steps_by_rank findings unchecked",
    "Audit.findings": "kind severity count message example remedy",
    "Audit.unchecked": "kind reason",
    "Comparison": "format base new verdict ratio interval reason more_seconds margin passed "
    "seconds cases notes",
    "Comparison.cases": "name verdict reason changes more_seconds pairs",
    "Comparison.cases.changes": "metric base new ratio interval margin verdict",
    "Comparison.cases.pairs": "base new",
    "Comparison.cases.pairs.base": "samples_per_s cpu_s_per_sample peak_memory_bytes",
}
KINDS = (
    "overlap padding missing uneven_steps same_order stale_epoch worker_duplicates idle_workers "
    "same_augmentation nondeterministic imbalance"
)
VERDICTS = "improved regressed equivalent inconclusive incomparable"


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_released_call_still_binds(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    present = inspect.signature(pkgutil.resolve_name(f"ddp_bench:{name}")).parameters

    def described(parameters, names):
        return [(key, parameters[key].kind, parameters[key].default) for key in names]

    assert described(present, released) == described(released, released)
    positional = [key for key in released if released[key].kind.name == "POSITIONAL_OR_KEYWORD"]
    assert list(present)[: len(positional)] == positional
    added = [present[key] for key in present if key not in released]
    assert all(parameter.default is not parameter.empty for parameter in added)


def test_the_package_exports_its_functions():
    assert {"adaptive", "audit", "autotune", "compare", "sweep"} <= set(ddp_bench.__all__)


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    present = {flag for parameter in parameters for flag in parameter.opts}
    released = f"{FLAGS[command]} {LATER_FLAGS.get(command, '')}"
    assert {f"--{flag}" for flag in released.split()} - present == set()


@pytest.mark.parametrize("command", ["run", "compare", "audit"])
def test_a_command_after_two_dashes_is_started(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    extra = ["--base-ref", "HEAD"] * (command == "compare")
    for git in ("init -q", "-c user.name=t -c user.email=t@localhost commit -qm t --allow-empty"):
        subprocess.run(["git", *git.split()], check=True)
    job = sys.executable, "-c", f"open({str(tmp_path / 'ran')!r}, 'w')"
    subprocess.run([sys.executable, "-m", "ddp_bench", command, *extra, "--", *job])
    assert (tmp_path / "ran").exists()


def test_the_report_of_an_adaptive_loader():
    from torch.utils.data import DataLoader

    report = ddp_bench.adaptive(DataLoader([0])).tuning_report
    assert {"given", "settings", "recommended", "gain", "changes", "notes"} <= set(vars(report))


def test_keywords_of_sweep_and_keys_of_a_config():
    assert (
        set(f"{SWEEP_OPTIONS} {LATER_FLAGS['sweep']}".replace("-", "_").split())
        - set(Options.model_fields)
        == set()
    )


def record_in(annotation):
    if inspect.isclass(annotation) and not get_args(annotation):
        return annotation if issubclass(annotation, BaseModel) else None
    return next(filter(None, map(record_in, get_args(annotation))), None)


@pytest.mark.parametrize("path", FIELDS)
def test_record_fields(path):
    root, *steps = path.split(".")
    record = {"Run": Run, "Audit": Audit, "Comparison": Comparison}[root]
    for step in steps:
        record = record_in(record.model_fields[step].annotation)
    assert set(FIELDS[path].split()) - set(record.model_fields) == set()


def test_kinds_and_verdicts():
    assert set(KINDS.split()) <= set(get_args(Kind))
    assert set(VERDICTS.split()) == set(get_args(Verdict))
    assert Audit(dataset="d", world_size=1, num_workers=0, steps_by_rank=(1,)).ok


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, part in items for key, leaf in leaves(part, (*path, name)).items()}


@pytest.mark.parametrize("path", [H100, TUNED], ids=["sweep", "run"])
def test_a_stored_run_keeps_every_figure(path):
    stored = leaves(json.loads(path.read_text()))
    read = leaves(load_run(path).model_dump(mode="json"))
    assert {key: read.get(key) for key in stored} == stored


@pytest.mark.parametrize("form", ["table", "markdown", "csv", "html", "json"])
@pytest.mark.parametrize("path", [H100, TUNED], ids=["sweep", "run"])
def test_a_stored_run_is_reported(path, form, tmp_path):
    assert run(["report", str(path), "--format", form, "--output", str(tmp_path / "out")]) == 0
    assert load_run(path).trials[0].dataset in (tmp_path / "out").read_text()


@pytest.mark.parametrize(
    "baseline", [H100, STORED / "pytest-benchmark.json"], ids=["run", "pytest"]
)
def test_a_stored_baseline_is_compared(baseline):
    result = ddp_bench.compare(baseline, baseline)
    assert (result.passed, result.ratio) == (True, 1)
    assert all(case.changes[0].metric == "samples_per_s" for case in result.cases)


def test_a_cache_entry_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    key = "936f6b578d7ada7555b9267e80c1f3e4"
    (folder := tmp_path / "ddp_bench/tuned").mkdir(parents=True)
    shutil.copy(STORED / "cache-entry.json", folder / f"{key}.json")
    entry = cache.recall(key)
    assert entry["settings"]["num_workers"] == 0
    assert Run.model_validate_json(entry["run"]).recommendations[0].settings.num_workers == 0
