"""Is `ddp-bench run` right, and what does it cost? About 7 minutes on 2 idle cores.

    python -m bench.watching [--quick] [accuracy] [cost]

Accuracy: its rate and wait beside each script's own account, and the rate that its predicted
settings deliver beside the best of a grid. Cost: a step, the start and a million steps, with and
without it, and with TraceML (`pip install traceml-ai`) where that is installed.
"""

import importlib.util
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

from tabulate import tabulate

from bench.results import save
from bench.watched_job import KINDS
from ddp_bench.schema.settings import Settings
from ddp_bench.store.runs import read_run, runs_in

HERE = Path(__file__).resolve().parent
BIN = Path(sys.executable).parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
GRID = [Settings.of(workers, persistent=True) for workers in (1, 2, 4, 8, 16)]


def launch(command, folder):
    """Runs it in the folder, and returns what it wrote to result.json."""
    (folder / "result.json").unlink(missing_ok=True)
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    if done.returncode or not (folder / "result.json").exists():
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    return json.loads((folder / "result.json").read_text())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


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


def cost(steps, rounds, long_steps):
    script = str(HERE / "watched_steps.py")
    arguments = [str(steps), "0.01", "result.json"]
    commands = {"alone": [sys.executable, script, *arguments]}
    commands["ddp-bench"] = watched(commands["alone"])
    if importlib.util.find_spec("traceml_ai"):
        ports = [f"--master-port={free_port()}", f"--aggregator-port={free_port()}"]
        commands["TraceML"] = [
            BIN / "traceml",
            "run",
            script,
            *ports,
            "--args",
            *arguments,
            "traceml",
        ]
    seen, failures = {name: [] for name in commands}, {}
    with tempfile.TemporaryDirectory() as name:
        for turn in range(rounds):
            for tool, command in commands.items():
                if tool == "TraceML" and (turn >= 2 or failures):
                    continue
                began = time.monotonic()
                try:
                    result = launch(command, Path(name))
                except RuntimeError as error:
                    if tool != "TraceML":
                        raise
                    failures[tool] = str(error).splitlines()[-1]
                    continue
                seen[tool].append((result["first_batch_at"] - began, result["step_s"]))
        long = launch(
            watched([sys.executable, script, str(long_steps), "0", "result.json"]), Path(name)
        )
    medians = {
        tool: list(map(median, zip(*runs, strict=True))) for tool, runs in seen.items() if runs
    }
    start_s, step_s = medians.pop("alone")
    early, late = long["memory"]
    return {
        "step_s_alone": step_s,
        "tools": {
            tool: {"start_up_s": own_start_s - start_s, "step_cost": own_step_s / step_s - 1}
            for tool, (own_start_s, own_step_s) in medians.items()
        },
        "did_not_run": list(failures),
        "long_steps": long_steps,
        "growth_bytes": {"job": late[0] - early[0], "ddp-bench": late[1] - early[1]},
    }


def main(arguments):
    quick = "--quick" in arguments
    parts = set(arguments) - {"--quick"} or {"accuracy", "cost"}
    figures = {}
    if "accuracy" in parts:
        kinds = ["wrapper"] if quick else KINDS
        rows = [accuracy(kind, 4, GRID[2:3] if quick else GRID) for kind in kinds]
        print(tabulate(rows, "keys", floatfmt=".3f"))
        figures["loops"] = rows
        figures["summary"] = {
            "worst_rate_error": max(abs(row["rate_error"]) for row in rows),
            "worst_wait_error": max(abs(row["wait_error"]) for row in rows),
            "mean_share_of_best": mean(row["share_of_best"] for row in rows),
        }
        print(json.dumps(figures["summary"], indent=1))
    if "cost" in parts:
        figures["cost"] = cost(100, 1, 50_000) if quick else cost(400, 5, 1_000_000)
        print(json.dumps(figures["cost"], indent=1))
    if not quick:
        save("watching" if len(parts) == 2 else f"watching-{parts.pop()}", figures)


if __name__ == "__main__":
    main(sys.argv[1:])
