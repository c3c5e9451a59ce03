"""An executor whose ranks are simulated, so that the engine is tested exactly and at once."""

from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np

from ddp_bench.base.errors import JobFailure
from ddp_bench.base.records.loader_spec import LoaderSpec, RankInfo
from ddp_bench.base.records.trace import BATCH_RECORD, Ceiling, Memory, Trace

NODE = RankInfo("here", 0, frozenset(range(8)), 8, 64 * 2**30, 8 * 2**30)
SPEC = LoaderSpec(NODE, None, 10, 1000, 10_000, False, "fork", False, False)


def simulate(window, length, cpu_s, wait_s, step_s, host_s=0.0, cores=8, start_s=0.0, slow=None):
    """The trace of a loader whose threads share the cores evenly. A batch waits and then
    computes; a step computes for `host_s` and then sleeps. `slow(n)` scales a worker's batch n."""
    warm = window.slow_batches * window.settings.persistent_workers

    def scale(batch):
        return slow(warm + batch // workers) if slow and workers else 1.0

    workers, ahead = window.settings.num_workers, window.settings.queued_batches
    steps, now, made = min(window.batches, length), start_s, {}
    arrived, stepped, queued, running = [], [], [0.0], {}  # running: [sleep, cpu, ...] by thread
    following = list(range(max(workers, 1)))
    while len(stepped) < steps or running:
        for worker, batch in enumerate(following):
            asked = batch < len(arrived) + ahead if workers else batch == len(stepped)
            if worker not in running and asked and batch < length and len(stepped) < steps:
                running[worker] = [wait_s * scale(batch), cpu_s * scale(batch), batch, now]
        if "step" not in running and len(arrived) in made and len(arrived) < steps:
            arrived.append(now)
            running["step"] = [step_s - host_s, host_s]
            continue
        computing = [name for name, job in running.items() if job[0] <= 0 or name == "step"]
        computing = [name for name in computing if running[name][1] > 0]
        speed = min(1.0, cores / max(len(computing), 1))
        left = [job[1] / speed if name in computing else job[0] for name, job in running.items()]
        now += (passed := max(0.0, min(left)))
        queued[-1] += passed * (1 - speed) * ("step" in computing)
        for name, job in list(running.items()):
            job[name in computing] -= passed * (speed if name in computing else 1) + 1e-12
            if max(job[:2]) <= 0 and running.pop(name):
                if name == "step":
                    stepped.append(now)
                    queued.append(0.0)
                else:
                    made[job[2]] = name, job[3], now
                    following[name] += len(following)
    records = np.zeros(len(made), BATCH_RECORD)
    scales = np.array([scale(batch) for batch in sorted(made)])
    records["batch"], records["cpu_s"], records["cores"] = sorted(made), cpu_s * scales, 8
    rows = np.array([made[batch] for batch in sorted(made)])
    records["worker"], records["start_s"], records["end_s"] = rows.T
    records["queued_s"] = records["end_s"] - records["start_s"] - (cpu_s + wait_s) * scales
    return Trace(
        *(0.0, np.array(arrived), np.array(stepped), stepped[-1], 0.0, steps * host_s, 0),
        cut_short=steps == window.batches and not window.whole,
        lead=window.lead,
        slow_batches=1 if warm else window.slow_batches,
        queued_s=sum(queued[window.lead :]),
        samples=10 * steps,
        made=records,
        cpu_s=steps * host_s + len(made) * cpu_s,
        host_s=1.0,
    )


@dataclass
class FakeRank:
    cpu_s: float = 0.0
    wait_s: float = 0.0
    step_s: float = 0.01  # of a real step; an emulated one's is the case's
    host_s: float = 0.0
    device_s: float | None = None
    batch_bytes: int = 1000
    spec: LoaderSpec = SPEC
    length: int | None = None  # the real one, where the spec does not say
    repeats: str | None = None
    fails: object = lambda settings: None  # gives an error to raise
    slow: object = None
    windows: list = field(default_factory=list)
    rank: int = 0

    def state(self, case, make=None):
        return SimpleNamespace()

    def describe(self, case):
        return self.spec

    def observe(self, case, window):
        self.windows.append(window)
        if error := self.fails(window.settings):
            raise error
        step = self.step_s, self.host_s
        if case.step.kind != "user":
            step = case.step.seconds or 0.0, case.step.cpu_seconds or 0.0
        length = self.length or self.spec.epoch_batches
        step_s, host_s = step if window.stepped else (0.0, 0.0)
        cores = self.spec.place.cores
        costs = self.cpu_s, self.wait_s, step_s, host_s
        trace = simulate(window, length, *costs, cores, slow=self.slow)
        emulated = case.step.kind == "emulated" and window.stepped
        return replace(
            trace,
            busy_s=np.full(len(trace.arrived_s), step_s) if emulated else None,
            batch_bytes=self.batch_bytes,
            shared_bytes=self.batch_bytes,
            memory=Memory(2**30, 2**25),
        )

    def time_ceiling(self, case, seconds, sample):
        return Ceiling(10, self.step_s, self.host_s, self.device_s)

    def stream_repeats(self, case):
        return self.repeats

    def checksum(self, case):
        return "the same"

    def forget_data(self):
        self.windows.append("forgot")


class FakeExecutor:
    """It is its own launcher too."""

    restart_key, nodes = None, ()

    def __init__(self, *ranks):
        self.ranks, self.restarts = ranks, 0

    def call(self, task, deadline=None):
        try:
            return [task(rank) for rank in self.ranks]
        except AttributeError as error:  # a task that needs a real dataset
            raise JobFailure(str(error)) from error

    def close(self):
        self.restarts += 1

    def job(self, case):
        return self
