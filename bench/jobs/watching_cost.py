"""Measures what `ddp-bench run` costs a job, in about 12 minutes.

One script runs alone, under `run`, under `run --tune`, and under TraceML (`pip install traceml-ai`)
if that is installed. The copies stay alive and take turns of about 0.2 s, so that all meet the same
drift. The `run` process is paused outside its job's turns, so all that it does falls on that job.
"""

import argparse
import contextlib
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Listener
from pathlib import Path
from statistics import mean, median, stdev
from typing import NamedTuple

import psutil

from bench.common.ports import free_port
from bench.common.results import compile_package, save

SCRIPT = Path(__file__).with_name("watched_steps.py")


class Loop(NamedTuple):
    spin_s: float  # the step spins for so long, and then steps its optimizer
    workers: int
    epoch_batches: int
    turn_steps: int


LOOPS = {
    "10 ms step": Loop(0.01, 2, 10**7, 20),
    "0.25 ms step, no workers": Loop(0.0002, 0, 10**7, 800),
    "0.25 ms step, 2 workers": Loop(0.0002, 2, 10**7, 300),
    "ten-batch epochs": Loop(0.01, 2, 10, 20),
}
USUAL = LOOPS["10 ms step"]


def command(tool, *arguments):
    if tool == "TraceML":
        ports = f"--master-port={free_port()}", f"--aggregator-port={free_port()}"
        program = Path(sys.executable).with_name("traceml")
        return [program, "run", SCRIPT, *ports, "--args", *arguments, "traceml"]
    watcher = [sys.executable, "-m", "ddp_bench", *tool.split(), "--"] if tool != "alone" else []
    return [*watcher, sys.executable, SCRIPT, *arguments]


class Job(contextlib.ExitStack):
    """The script under a tool, once it has its first batch."""

    def __init__(self, tool, loop=USUAL):
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory())
        log = self.enter_context(Path(folder, "log").open("w"))  # noqa: SIM115
        with Listener(f"{folder}/socket") as listener:
            began, line = time.monotonic(), command(tool, listener.address, *map(str, loop[:3]))
            process = self.enter_context(subprocess.Popen(line, cwd=folder, stdout=log, stderr=log))
            self._script = self.enter_context(listener.accept())
        first_batch_at, pid = self._script.recv()
        self.start_s = first_batch_at - began
        self.script, self.launcher = psutil.Process(pid), psutil.Process(process.pid)
        self.callback(self._script.send, 0)
        self._watched = tool.startswith("run")
        self.callback(self.launcher.resume)

    def step_s(self, steps):
        self.launcher.resume()
        self._script.send(steps)
        seconds = self._script.recv()
        if self._watched:
            self.launcher.suspend()
        return seconds


def in_turn(tools, turn):
    return tools[:: -1 if turn % 2 else 1]


def with_error(values):
    error = stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
    return {"mean": mean(values), "standard_error": error}


def one_launch(loop, tools, turns):
    """Each tool's mean step, and the share of a core that the `run` process took in its turns."""
    steps_s = {tool: [] for tool in tools}
    with contextlib.ExitStack() as stack:
        jobs = {tool: stack.enter_context(Job(tool, loop)) for tool in tools}
        for job in jobs.values():
            job.step_s(5 * loop.turn_steps)
        cpu_s = -sum(jobs["run"].launcher.cpu_times()[:2])
        for turn in range(turns):
            for tool in in_turn(tools, turn):
                steps_s[tool].append(jobs[tool].step_s(loop.turn_steps))
        cpu_s += sum(jobs["run"].launcher.cpu_times()[:2])
    run_s = sum(steps_s["run"]) * loop.turn_steps
    return {tool: mean(steps_s[tool]) for tool in tools}, cpu_s / run_s


def step_cost(loop, tools, launches, turns):
    """The error is over launches, since two processes of one script differ more than two turns."""
    steps_s, cpu_shares = zip(
        *(one_launch(loop, tools, turns) for _ in range(launches)), strict=True
    )
    costs = {
        tool: with_error([each[tool] / each["alone"] - 1 for each in steps_s]) for tool in tools[1:]
    }
    alone_s = median(each["alone"] for each in steps_s)
    return {"step_s_alone": alone_s, "step_cost": costs, "run_cores": mean(cpu_shares)}


def start_up(tools, turns):
    """The time to the first batch, less the CPU time of importing torch, which varies by more than
    is sought. The tools after the first two get only a few turns."""
    added_s = {tool: [] for tool in tools[1:]}
    for turn in range(turns):
        starts_s = {}
        for tool in in_turn(tools if turn < 2 else tools[:2], turn):
            with Job(tool) as job:
                starts_s[tool] = job.start_s
        for tool in starts_s.keys() - {"alone"}:
            added_s[tool].append(starts_s[tool] - starts_s["alone"])
    return {"start_up_s": {tool: with_error(own_s) for tool, own_s in added_s.items()}}


def memory(steps):
    """The RSS after each tenth of the steps, which follow a fifth as many."""
    with Job("run", Loop(0, 0, 10**7, 0)) as job:
        processes, readings = {"job": job.script, "run": job.launcher}, {"job": [], "run": []}
        for count in [steps // 5] + [steps // 10] * 10:
            job.step_s(count)
            for name, process in processes.items():
                readings[name].append(process.memory_info().rss)
    growth = {name: rss[-1] - rss[0] for name, rss in readings.items()}
    return {"steps": steps, "growth_bytes": growth, "rss_bytes": readings}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only show that it runs")
    parser.add_argument("--only", choices=LOOPS, help="time only this loop, and store nothing")
    flags = parser.parse_args()
    compile_package()
    tools = ["alone", "run", "run --tune"]
    tools += ["TraceML"] * bool(importlib.util.find_spec("traceml_ai"))
    if flags.quick:
        figures = step_cost(USUAL, tools[:2], 1, 2) | start_up(tools[:2], 1) | memory(1000)
    elif flags.only:
        figures = step_cost(LOOPS[flags.only], tools, 1, 30)
    else:
        figures = {"loops": {name: step_cost(loop, tools, 3, 35) for name, loop in LOOPS.items()}}
        figures |= start_up(tools, 4) | memory(400_000)
        save("watching-cost", figures)
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
