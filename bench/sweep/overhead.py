"""What measuring costs at an emulated 10 ms step: `python -m bench.sweep.overhead`, 2 minutes.

The harness and the plain loop take turns in the same processes, over the same whole epochs.
"""

import tracemalloc
from contextlib import closing
from statistics import median

from bench.common import results
from bench.common.plain_loop import epochs
from bench.common.zoo import Costly
from ddp_bench.engine.trial_runner import TrialRunner
from ddp_bench.executors.local import LocalExecutor
from ddp_bench.measure.loop import TimedLoop
from ddp_bench.process.heartbeat import Heartbeat
from ddp_bench.schema.case import Case, StepSpec
from ddp_bench.schema.settings import Settings
from ddp_bench.schema.trace import Window
from ddp_bench.workloads.step import Step

_STEP_S, _BATCH_SIZE, _BATCHES, _TURNS = 0.010, 8, 100, 9


def cost(job, ranks, settings):
    """The share of throughput lost, as the median of the turns."""
    data = Costly(_BATCH_SIZE * _BATCHES * ranks, cpu=0.0002)
    step = StepSpec(kind="emulated", seconds=_STEP_S)
    case = Case(dataset=str(settings), world_size=ranks, batch_size=_BATCH_SIZE, step=step)
    runner = TrialRunner(job, case, lambda: data)
    runner.observe(settings, 0.2)
    losses = []
    for _ in range(_TURNS):
        (plain_s,) = job.call(lambda rank: epochs(data, _BATCH_SIZE, _STEP_S, dict(settings)))[0]
        losses.append(1 - plain_s / runner.observe(settings, 5.0).epoch_s)
    return median(losses)


def bytes_a_step():
    def peak(steps):
        tracemalloc.start()
        TimedLoop(Step(), Heartbeat(), Window(Settings(), steps)).run(range(steps))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    return (peak(500_000) - peak(5_000)) / 495_000


def main():
    lost = {}
    for ranks in (1, 2):
        with closing(LocalExecutor(ranks)) as job:
            for settings in (Settings.of(0), Settings.of(1, persistent=True)):
                lost[f"{ranks} rank(s), {settings}"] = cost(job, ranks, settings)
    figures = {"step": "emulated", "throughput lost": lost, "bytes a step": bytes_a_step()}
    print(figures)
    results.save("overhead", figures)


if __name__ == "__main__":
    main()
