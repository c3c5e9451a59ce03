"""Runs steps on two gloo ranks for test_real_steps.py, and is the user's file that they name."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torchvision
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.case import Case, StepSpec, Variant
from ddp_bench.trials.steps.build import build_step
from ddp_bench.trials.steps.restore import preserved


def tiny(num_classes):
    """No batch norm, whose statistics would tell small batches from a large one."""
    return nn.Sequential(nn.Conv2d(3, 4, 4), nn.Flatten(), nn.Linear(4, num_classes))


def annotated_hook(state, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return allreduce_hook(state, bucket)


def local_hook(state, bucket):
    unchanged = torch.futures.Future()
    unchanged.set_result(bucket.buffer())
    return unchanged


def futureless_hook(state, bucket):
    return bucket.buffer()


def user_step(device):
    model = DistributedDataParallel(tiny(10).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(batch):
        model(batch[0].to(device)).sum().backward()
        optimizer.step()

    return step


def batches(rank):
    generator = torch.Generator().manual_seed(rank)
    images = torch.randn(4, 2, 3, 4, 4, generator=generator)
    return list(zip(images, torch.randint(1000, (4, 2), generator=generator), strict=True))


def built(kind="model", name="tiny", **variant):
    torch.manual_seed(0)
    spec, variant = StepSpec(kind=kind, name=name), Variant(**variant)
    case = Case(dataset="synthetic", world_size=2, batch_size=2, step=spec, variant=variant)
    return build_step(case, torch.device("cpu"))


def trained(**choices):
    step = built(**choices)
    start = step.checksum()
    step.begin()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for batch in batches(dist.get_rank()):
            step(batch)
    step.drain()
    calls = [event.name for event in profile.events()]
    return {
        "all_reduces": calls.count("c10d::allreduce_"),
        "barriers": calls.count("c10d::barrier"),
        "start": start,
        "end": step.checksum(),
        "lockstep": step.lockstep,
        **vars(step.end()),
    }


def accumulated_and_large_gradients():
    step = built(accumulation=4)
    seen = []
    step._optimizer.register_step_pre_hook(lambda *_: seen.append(gradients(step.model)))
    for batch in batches(dist.get_rank()):
        step(batch)
    torch.manual_seed(0)
    alone = tiny(1000)
    images, labels = map(torch.cat, zip(*batches(0), *batches(1), strict=True))
    nn.functional.cross_entropy(alone(images), labels).backward()
    return seen, gradients(alone)


def gradients(model):
    return torch.cat([each.grad.flatten() for each in model.parameters()]).tolist()


def losses(disturbed):
    torch.manual_seed(0)
    net = nn.Sequential(nn.BatchNorm2d(3), tiny(10))
    model = DistributedDataParallel(net, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters())

    def epoch():
        for images, _ in batches(dist.get_rank()):
            optimizer.zero_grad(set_to_none=False)
            loss = model(images).square().mean()
            loss.backward()
            optimizer.step()
            yield loss.item()

    found = []
    for _ in range(2):
        if disturbed:
            with preserved([model, optimizer]):
                list(epoch())
        found += epoch()
    return found


def refusal(**choices):
    try:
        trained(**choices)
    except UserError as error:
        return str(error)


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torchvision.models._api.register_model()(tiny).__module__ = "torchvision.models.tiny"
    found = {
        "plain": trained(),
        "no hook": trained(comm_hook="none"),
        "accumulation": trained(accumulation=4),
        "barrier": trained(barrier=True),
        "unused": trained(find_unused_parameters=True),
        "fp16": trained(precision="fp16"),
        "bf16": trained(precision="bf16"),
        "fp16 hook": trained(comm_hook="fp16"),
        "bf16 hook": trained(comm_hook="bf16"),
        "own hook": trained(comm_hook=f"{__file__}:annotated_hook"),
        "local hook": trained(comm_hook=f"{__file__}:local_hook"),
        "user": trained(kind="user", name=f"{__file__}:user_step", barrier=True),
        "gradients": accumulated_and_large_gradients(),
        "losses": [losses(disturbed=False), losses(disturbed=True)],
        "futureless": refusal(comm_hook=f"{__file__}:futureless_hook"),
    }
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
