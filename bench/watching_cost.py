"""What does `ddp-bench run` cost? `python -m bench.watching_cost [--quick]`, about 8 minutes.

One script runs alone, under `run`, under `run --tune`, and under TraceML (`pip install traceml-ai`)
if that is installed. The copies stay alive and take turns of 100 steps, so that all meet the same
drift. `--quick` only shows that it runs, and stores nothing.
"""

import contextlib
import importlib.util
import json
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Listener
from pathlib import Path
from statistics import mean, median, stdev

import psutil

from bench.results import compile_package, save

SCRIPT = Path(__file__).with_name("watched_steps.py")
STEP_S, TURN_STEPS = 0.01, 100


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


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

    def step_s(self, steps=TURN_STEPS):
        self._script.send(steps)
        return self._script.recv()


def in_turn(tools, turn):
    return tools[:: -1 if turn % 2 else 1]


def with_error(values):
    error = stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
    return {"mean": mean(values), "standard_error": error}


def step_cost(tools, launches, turns):
    """Also the share of a core that the `run` process itself takes meanwhile."""
    steps_s, cpu_shares = {tool: [] for tool in tools}, []
    for _ in range(launches):
        with contextlib.ExitStack() as stack:
            jobs = {tool: stack.enter_context(Job(tool)) for tool in tools}
            for job in jobs.values():
                job.step_s()
            watcher = jobs["run"].launcher
            watcher.cpu_percent()
            for turn in range(turns):
                for tool in in_turn(tools, turn):
                    steps_s[tool].append(jobs[tool].step_s())
            cpu_shares.append(watcher.cpu_percent() / 100)
    alone_s = steps_s.pop("alone")
    costs = {
        tool: with_error([ours / theirs - 1 for ours, theirs in zip(own_s, alone_s, strict=True)])
        for tool, own_s in steps_s.items()
    }
    return {"step_s_alone": median(alone_s), "step_cost": costs, "run_cores": mean(cpu_shares)}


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


def memory_growth(steps):
    """Over so many steps, after a fifth as many."""
    with Job("run", step_s=0) as job:
        processes, readings = {"job": job.script, "run": job.launcher}, []
        for count in (steps // 5, steps):
            job.step_s(count)
            readings.append({name: each.memory_info().rss for name, each in processes.items()})
    early, late = readings
    return {"steps": steps, "growth_bytes": {name: late[name] - early[name] for name in processes}}


def main(quick):
    compile_package()
    tools = ["alone", "run", "run --tune"]
    tools += ["TraceML"] * bool(importlib.util.find_spec("traceml_ai"))
    if quick:
        figures = step_cost(tools[:2], 1, 2) | start_up(tools[:2], 1) | memory_growth(1000)
    else:
        others = step_cost(tools, 1, 8)["step_cost"]
        figures = step_cost(tools[:2], 3, 14) | start_up(tools, 8) | memory_growth(1_000_000)
        figures["step_cost"] = others | figures["step_cost"]
        save("watching-cost", figures)
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main(quick="--quick" in sys.argv)
