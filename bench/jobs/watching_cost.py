"""What does `ddp-bench run` cost? `python -m bench.jobs.watching_cost [--quick]`, about 8 minutes.

One script runs alone, under `run`, under `run --tune`, and under TraceML (`pip install traceml-ai`)
if that is installed. The copies stay alive and take turns of 20 steps, so that all meet the same
drift. The `run` process is paused outside its job's turns, so all that it does falls on that job.
`--quick` only shows that it runs, and stores nothing.
"""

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

import psutil

from bench.common.ports import free_port
from bench.common.results import compile_package, save

SCRIPT = Path(__file__).with_name("watched_steps.py")
STEP_S, TURN_STEPS = 0.01, 20


def command(tool, *arguments):
    if tool == "TraceML":
        ports = f"--master-port={free_port()}", f"--aggregator-port={free_port()}"
        program = Path(sys.executable).with_name("traceml")
        return [program, "run", SCRIPT, *ports, "--args", *arguments, "traceml"]
    watcher = [sys.executable, "-m", "ddp_bench", *tool.split(), "--"] if tool != "alone" else []
    return [*watcher, sys.executable, SCRIPT, *arguments]


class Job(contextlib.ExitStack):
    """The script under a tool, once it has its first batch."""

    def __init__(self, tool, step_s=STEP_S):
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory())
        log = self.enter_context(Path(folder, "log").open("w"))  # noqa: SIM115
        with Listener(f"{folder}/socket") as listener:
            began, line = time.monotonic(), command(tool, listener.address, str(step_s))
            process = self.enter_context(subprocess.Popen(line, cwd=folder, stdout=log, stderr=log))
            self._script = self.enter_context(listener.accept())
        first_batch_at, pid = self._script.recv()
        self.start_s = first_batch_at - began
        self.script, self.launcher = psutil.Process(pid), psutil.Process(process.pid)
        self.callback(self._script.send, 0)
        self._watched = tool.startswith("run")
        self.callback(self.launcher.resume)

    def step_s(self, steps=TURN_STEPS):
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


def one_launch(tools, turns):
    """Each tool's mean step, and the share of a core that the `run` process took in its turns."""
    steps_s = {tool: [] for tool in tools}
    with contextlib.ExitStack() as stack:
        jobs = {tool: stack.enter_context(Job(tool)) for tool in tools}
        for job in jobs.values():
            job.step_s(100)
        cpu_s = -sum(jobs["run"].launcher.cpu_times()[:2])
        for turn in range(turns):
            for tool in in_turn(tools, turn):
                steps_s[tool].append(jobs[tool].step_s())
        cpu_s += sum(jobs["run"].launcher.cpu_times()[:2])
    return {tool: mean(steps_s[tool]) for tool in tools}, cpu_s / (sum(steps_s["run"]) * TURN_STEPS)


def step_cost(tools, launches, turns):
    """The error is over launches, since two processes of one script differ more than two turns."""
    steps_s, cpu_shares = zip(*(one_launch(tools, turns) for _ in range(launches)), strict=True)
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
    with Job("run", step_s=0) as job:
        processes, readings = {"job": job.script, "run": job.launcher}, {"job": [], "run": []}
        for count in [steps // 5] + [steps // 10] * 10:
            job.step_s(count)
            for name, process in processes.items():
                readings[name].append(process.memory_info().rss)
    growth = {name: rss[-1] - rss[0] for name, rss in readings.items()}
    return {"steps": steps, "growth_bytes": growth, "rss_bytes": readings}


def main(quick):
    compile_package()
    tools = ["alone", "run", "run --tune"]
    tools += ["TraceML"] * bool(importlib.util.find_spec("traceml_ai"))
    if quick:
        figures = step_cost(tools[:2], 1, 2) | start_up(tools[:2], 1) | memory(1000)
    else:
        others = step_cost(tools, 3, 20)["step_cost"]
        figures = step_cost(tools[:2], 5, 80) | start_up(tools, 6) | memory(400_000)
        figures["step_cost"] = others | figures["step_cost"]
        save("watching-cost", figures)
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main(quick="--quick" in sys.argv)
