"""On a fast GPU a step lasts as long as the host takes to launch it, so ours must do no more on
the host than a plain one. Its operators and Python calls can be counted on a CPU."""

import sys
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torchvision
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from ddp_bench.base.records.case import Case, StepSpec
from ddp_bench.trials.steps.build import build_step

BATCH = torch.randn(2, 3, 32, 32), torch.tensor([1, 2])


def plain_step():
    model = DistributedDataParallel(torchvision.models.resnet50())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step(batch):
        images, labels = (part.to("cpu", non_blocking=True) for part in batch)
        with torch.autocast("cpu", enabled=False):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class CountOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators[str(operator)] += 1
        return operator(*args, **(kwargs or {}))


def host_work(step):
    """The operators that a step dispatches, and the Python functions that it calls."""
    for _ in range(2):  # DDP rebuilds its buckets in the second
        step(BATCH)
    calls = Counter()
    sys.setprofile(lambda frame, event, _: calls.update([event]))
    try:
        step(BATCH)
    finally:
        sys.setprofile(None)
    with CountOperators() as counted:
        step(BATCH)
    return counted.operators, calls["call"]


@pytest.mark.slow
def test_our_resnet50_step_works_the_host_no_harder_than_a_plain_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    spec = StepSpec(kind="model", name="resnet50")
    case = Case(dataset="synthetic", world_size=1, batch_size=2, step=spec)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        operators, calls = host_work(build_step(case, torch.device("cpu")))
        plain_operators, plain_calls = host_work(plain_step())
    finally:
        dist.destroy_process_group()
    assert (operators - plain_operators).total() <= 3, operators - plain_operators
    assert calls <= 1.02 * plain_calls
