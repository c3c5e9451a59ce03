"""One node's rank in test_torchrun.py's job across network namespaces."""

import json
import multiprocessing
import os

import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import ddp_bench
from tests.e2e.faults import Items

multiprocessing.set_start_method("fork")  # it has no __main__ guard, which Python 3.14 would need

flags = {"dataset": "tests.e2e.faults:small", "batch_size": 4, "gpus": 2}
run = ddp_bench.sweep(step_time=0.001, num_workers=0, **flags)

# As in a job on NCCL, the default group is told its interface, and any other gloo group is not.
os.environ["GLOO_SOCKET_IFNAME"] = "link"
dist.init_process_group("gloo")
del os.environ["GLOO_SOCKET_IFNAME"]
loader = DataLoader(Items(101), batch_size=4, sampler=DistributedSampler(Items(101)))
found = {
    "sweep": run and sorted({trial.status for trial in run.trials}),
    "autotune": ddp_bench.autotune(loader, step_time=0.001, cache=False),
    "audit": [finding.kind for finding in ddp_bench.audit(loader).findings],
}
print(json.dumps(found))
dist.barrier()
dist.destroy_process_group()
