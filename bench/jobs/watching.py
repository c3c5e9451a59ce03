"""Is `ddp-bench run` right? `python -m bench.jobs.watching [KIND ...]`, about 8 minutes.

Its rate and wait beside each script's own account, and the rate that its predicted settings deliver
beside the best of a grid. Given kinds of loop, it runs only those and stores nothing.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

from tabulate import tabulate

from bench.common.results import compile_package, save
from bench.jobs.watched_job import KINDS
from ddp_bench.base.records.settings import Settings
from ddp_bench.results.store.runs import read_run, runs_in

HERE = Path(__file__).resolve().parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
GRID = [Settings.of(workers, persistent=True) for workers in (1, 2, 4, 8, 16)]


def launch(command, folder):
    """Runs it in the folder, and returns what it wrote to result.json."""
    (folder / "result.json").unlink(missing_ok=True)
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    if done.returncode or not (folder / "result.json").exists():
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    return json.loads((folder / "result.json").read_text())


def watched(command):
    return [sys.executable, "-m", "ddp_bench", "run", "--", *command]


def accuracy(kind, seconds, grid):
    launcher = [*TORCHRUN, "--nproc-per-node=2"] if kind == "slow rank" else [sys.executable]
    job = [*launcher, HERE / "watched_job.py", kind]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (own,) = launch(watched([*job, str(seconds), "result.json"]), folder)
        run = read_run(runs_in(folder / "results")[0])
        trial, pick = run.trials[0], run.recommendations[0]
        tried = list(dict.fromkeys([pick.settings, *grid]))
        texts = [settings.model_dump_json() for settings in tried]
        rates = [r["later_epochs"] for r in launch([*job, "0", "result.json", *texts], folder)]
    return {
        "kind": kind,
        "own_rate": own["samples_per_s"],
        "rate_error": trial.samples_per_s / own["samples_per_s"] - 1,
        "own_wait": own["data_wait"],
        "wait_error": trial.data_wait - own["data_wait"],
        "bottleneck": trial.bottleneck,
        "predicted": str(pick.settings),
        "prediction_error": pick.samples_per_s / rates[0] - 1,
        "share_of_best": rates[0] / max(rates),
    }


def main(kinds):
    compile_package()
    rows = [accuracy(kind, 8, GRID) for kind in kinds or KINDS]
    summary = {
        "worst_rate_error": max(abs(row["rate_error"]) for row in rows),
        "worst_wait_error": max(abs(row["wait_error"]) for row in rows),
        "mean_share_of_best": mean(row["share_of_best"] for row in rows),
    }
    print(tabulate(rows, "keys", floatfmt=".3f"), json.dumps(summary, indent=1), sep="\n")
    if not kinds:
        save("watching", {"loops": rows, "summary": summary})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="the kinds of loop; all by default")
    main(parser.parse_args().kinds)
