"""What only a real GPU can show, on each visible one. scripts/gpu_check runs these."""

import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

from ddp_bench import adaptive
from ddp_bench.base import _compat
from ddp_bench.base.records.case import Case, StepSpec, Variant
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.telemetry.gpus import visible_gpus
from ddp_bench.loader.inspection.loaders import with_settings
from ddp_bench.trials.steps.build import build_step
from ddp_bench.trials.steps.restore import preserved, preserved_random_state

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a CUDA GPU")


@pytest.fixture(scope="module", params=range(max(GPUS, 1)))
def device(request, tmp_path_factory):
    """That GPU, as the only rank of an NCCL group."""
    with pytest.MonkeyPatch.context() as patch, torch.cuda.device(request.param):
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        store = tmp_path_factory.mktemp("nccl") / "store"
        dist.init_process_group("nccl", f"file://{store}", rank=0, world_size=1)
        yield torch.device("cuda", request.param)
        dist.destroy_process_group()


def batch_of(size, side=224):
    return torch.randn(size, 3, side, side).pin_memory(), torch.randint(1000, (size,)).pin_memory()


def step_on(device, name, world_size=1, **variant):
    spec, variant = StepSpec(kind="model", name=name), Variant(**variant)
    case = Case(
        dataset="synthetic", world_size=world_size, batch_size=64, step=spec, variant=variant
    )
    return build_step(case, device)


def run(step, batch, seconds, pause_s=0.0):
    """What the device did, with as much of a trace as `device_seconds` reads."""
    step.begin()
    started, arrived_s = time.perf_counter(), []
    while time.perf_counter() - started < seconds or len(arrived_s) < 4:
        time.sleep(pause_s)
        arrived_s.append(time.perf_counter() - started)
        step(batch)
    step.drain()
    ended_s = time.perf_counter() - started
    return SimpleNamespace(arrived_s=arrived_s, ended_s=ended_s, **vars(step.end()))


def test_nvml_and_cuda_list_the_same_gpus():
    found = visible_gpus()
    assert len(found) == GPUS
    for index, gpu in enumerate(found):
        memory = torch.cuda.get_device_properties(index).total_memory
        assert gpu.memory_bytes == pytest.approx(memory, rel=0.1)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("pin", [False, True])
def test_pinned_batches_really_are_pinned(device, pin, workers):
    loader = DataLoader(TensorDataset(torch.randn(8, 3)), batch_size=4)
    loader = with_settings(loader, Settings.of(workers, persistent=pin, pin=pin))
    assert [images.is_pinned() for (images,) in loader] == [pin, pin]


@pytest.mark.parametrize("alone", [True, False], ids=["by NVML", "by the profiler"])
def test_the_devices_time_for_a_step_gives_what_nvml_reads_fed_or_starved(device, alone):
    if device.index not in (0, GPUS - 1):
        pytest.skip("the first and last GPU show that the right one is read")
    step, batch = step_on(device, "resnet50"), batch_of(64)
    run(step, batch, 1)
    device_s = step.device_seconds(lambda seconds: run(step, batch, seconds), alone)
    for pause_s in (0, 3 * device_s):
        run(step, batch, 1, pause_s)  # NVML looks back by up to a second
        trace = run(step, batch, 3, pause_s)
        utilization = device_s * len(trace.arrived_s) / trace.ended_s
        assert 0 < utilization < (0.35 if pause_s else 1.05)
        assert trace.gpu_memory_bytes > batch[0].nbytes
        if not torch.version.hip and "MIG" not in torch.cuda.get_device_name(device):
            assert utilization == pytest.approx(trace.nvml_utilization, abs=0.06)


@pytest.mark.parametrize(
    "variant",
    [
        {"precision": "off", "barrier": True},
        {"precision": "fp16", "comm_hook": "fp16", "accumulation": 2},
        {"find_unused_parameters": True},
        {"parallel": "dp", "world_size": GPUS},
    ],
    ids=str,
)
def test_variants_train(device, variant):
    if device.index:
        pytest.skip("once is enough, and DataParallel starts from the first GPU")
    step, batch = step_on(device, "resnet18", **variant), batch_of(8 * GPUS, side=64)
    before = step.checksum()
    for _ in range(40):  # fp16 skips updates until its loss scale has settled
        step(batch)
    use = run(step, batch, 0)
    assert step.checksum() != before
    assert use.all_reduce_s > 0 if step.lockstep else use.all_reduce_s is None


def test_stopping_a_pinning_loader_ends_its_pin_thread(device):
    threads = set(threading.enumerate())
    iterator = iter(DataLoader(torch.randn(64, 3), num_workers=2, pin_memory=True))
    assert next(iterator).is_pinned()
    _compat.stop_iterator(iterator)
    assert set(threading.enumerate()) <= threads


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.randn(4), index


def test_retuning_pins_and_leaves_the_losses_as_they_are(device):
    def train(workers):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1)).to(device)
        loader, losses = adaptive(DataLoader(Noisy(), 8, shuffle=True, num_workers=workers)), []
        for inputs, _ in loader:
            losses.append(model(inputs.to(device, non_blocking=True)).sum().item())
            pinned.add(inputs.is_pinned())
            time.sleep(0.005)
        return losses

    pinned = set()
    assert train(0) == train(2)
    assert pinned == {False, True}


def test_training_on_the_gpu_is_undone(device):
    model = torch.nn.Linear(4, 4, device=device)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()
    weight, random_state = model.weight.clone(), torch.cuda.get_rng_state(device)
    with preserved([model, optimizer, scaler]), preserved_random_state():
        scaler.scale(model(torch.randn(2, 4, device=device)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert not torch.equal(model.weight, weight)
    assert torch.equal(model.weight, weight)
    assert torch.equal(torch.cuda.get_rng_state(device), random_state)
    assert model.weight.grad is None and not optimizer.state
