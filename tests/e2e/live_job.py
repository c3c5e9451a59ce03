"""A training job's ranks, which call autotune and audit in several ways and note what came."""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

from ddp_bench import audit, autotune
from ddp_bench.analysis.search import space
from ddp_bench.trials.engine import warnings

space._FEW_WORKERS = 2  # forking many takes most of the time
warnings.other_load = lambda *_: ()  # other tests run too, and a busy machine's answer is not kept


class Waiting(Dataset):
    def __init__(self, wait=0.005, fails=False):
        self.wait, self.fails = wait, fails

    def __len__(self):
        return 101

    def __getitem__(self, index):
        if self.fails:
            raise OSError("the disk is gone")
        time.sleep(self.wait)
        return torch.ones(3)


class Fragile(Waiting):
    """On rank 1, a second worker dies or hangs a few batches in."""

    reads = 0

    def __init__(self, fault):
        super().__init__()
        self.fault = fault if dist.get_rank() else None

    def __getitem__(self, index):
        self.reads += 1
        if self.fault and getattr(get_worker_info(), "id", 0) and self.reads > 4:
            os.kill(os.getpid(), self.fault)
        return super().__getitem__(index)


def tuned(data, **arguments):
    try:
        found = autotune(data, batch_size=4, sampler=DistributedSampler(data), **arguments)
        reasons = [trial.reason for trial in found.report.trials if trial.reason]
        return {**found, "said": [*reasons, *(notice.message for notice in found.report.warnings)]}
    except (RuntimeError, ValueError) as error:
        return str(error)


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    seen = {"spawned workers": tuned(Waiting(), step_time=0.01)}
    multiprocessing.set_start_method("fork", force=True)
    seen["first"] = tuned(Waiting(), step_time=0.01)
    seen["again"] = tuned(Waiting(), step_time=0.01)

    model = DistributedDataParallel(torch.nn.Linear(3, 1))
    optimizer, before = torch.optim.SGD(model.parameters(), 0.01), model.module.weight.clone()

    def step(batch):
        model(batch).sum().backward()
        optimizer.step()

    seen["real step"] = tuned(Waiting(), step=step, restore=(model, optimizer))
    real = {"step": step, "restore": (model, optimizer), "cache": False}
    seen["worker dies"] = tuned(Fragile(signal.SIGKILL), **real)
    seen["worker hangs"] = tuned(Fragile(signal.SIGSTOP), budget=6, **real)
    seen["children"] = len(multiprocessing.active_children())
    seen["restored"] = torch.equal(model.module.weight, before)
    seen["fails"] = tuned(Waiting(fails=rank == 1))
    seen["hangs"] = tuned(Waiting(wait=3600 * rank), budget=4)
    seen["bad argument"] = tuned(Waiting(), num_workers=-rank)
    found = audit(DataLoader(Waiting(0), batch_size=4, sampler=DistributedSampler(Waiting())))
    seen["audit"] = [[finding.kind, finding.count] for finding in found.findings]
    dist.all_reduce(total := torch.ones(()))
    seen["still in step"] = total.item()
    Path(folder, f"{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
