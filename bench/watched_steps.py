"""A bare loop that reports its start, its time for a step and its memory, to show what watching
costs.

    python bench/watched_steps.py STEPS STEP_SECONDS RESULT.json [traceml]
"""

import contextlib
import json
import sys
import time

import psutil
import torch
from torch.utils.data import DataLoader

steps, step_s, path, *traced = int(sys.argv[1]), float(sys.argv[2]), *sys.argv[3:]
torch.set_num_threads(1)
model = torch.nn.Linear(4, 1)
if traced:
    import traceml_ai

    traceml_ai.init(mode="auto")

watcher = psutil.Process().parent()
loader = DataLoader(range(4 * steps), batch_size=4, num_workers=1 if step_s else 0)
memory = []
for number, batch in enumerate(loader):
    if number == 0:
        first_batch_at = time.monotonic()
    if step_s:
        # A step of fixed length that keeps its core busy, so that none of the cost is hidden.
        with traceml_ai.trace_step(model) if traced else contextlib.nullcontext():
            until = time.thread_time() + step_s
            model(batch.float()).sum().backward()
            while time.thread_time() < until:
                pass
    if number in (steps // 5, steps - 1):
        memory.append([process.memory_info().rss for process in (psutil.Process(), watcher)])
        ended_at = time.monotonic()

with open(path, "w") as file:
    each_s = (ended_at - first_batch_at) / steps
    json.dump({"first_batch_at": first_batch_at, "step_s": each_s, "memory": memory}, file)
