"""A bare loop that steps when `watching_cost` tells it to, and reports its time and memory.

python bench/jobs/watched_steps.py SOCKET STEP_SECONDS WORKERS EPOCH_BATCHES [traceml]
"""

import contextlib
import itertools
import os
import sys
import time
from multiprocessing.connection import Client


class TorchImportClock:
    """The CPU time of importing torch, up to where a tool that waits for that import begins."""

    def __init__(self):
        self.began_s, self.seconds = time.thread_time(), None
        sys.meta_path.insert(0, self)

    def find_spec(self, name, path=None, target=None):
        if name == "ddp_bench":
            self.stop()

    def stop(self):
        self.seconds = self.seconds or time.thread_time() - self.began_s


clock = TorchImportClock()
import torch  # noqa: E402

clock.stop()

address, step_s, workers, epoch_batches, *traced = sys.argv[1:]
step_s, workers, epoch_batches = float(step_s), int(workers), int(epoch_batches)
torch.set_num_threads(1)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.0)
if traced:
    import traceml_ai

    traceml_ai.init(mode="auto")


def step(batch):
    """It keeps its core busy for a fixed time, so that none of the cost is hidden."""
    with traceml_ai.trace_step(model) if traced else contextlib.nullcontext():
        until = time.thread_time() + step_s
        model(batch.float()).sum().backward()
        while time.thread_time() < until:
            pass
        optimizer.step()


loader = torch.utils.data.DataLoader(range(4 * epoch_batches), batch_size=4, num_workers=workers)
batches = (batch for _ in itertools.count() for batch in loader)
next(batches)
with Client(address) as benchmark:
    benchmark.send((time.monotonic() - clock.seconds, os.getpid()))
    while steps := benchmark.recv():
        began = time.monotonic()
        for batch in itertools.islice(batches, steps):
            if step_s:
                step(batch)
        benchmark.send((time.monotonic() - began) / steps)
