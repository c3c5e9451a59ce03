"""The GPUs that CUDA would show this job, found without torch and without starting CUDA."""

import os
import re
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml

from ddp_bench.base.records.machine import Gpu
from ddp_bench.base.telemetry.cuda_order import cuda_uuids
from ddp_bench.base.telemetry.nvml import ask, session
from ddp_bench.base.telemetry.rocm import rocm_gpus

# NVML may list no process in a container, and only the server under MPS. Then a GPU counts as
# busy if it has more use than a desktop makes of it.
_BUSY_PERCENT = 30
_BUSY_BYTES = 2 * 2**30
_SERVICE_BYTES = 100 * 2**20  # a training process's CUDA context alone is larger
_SERVICES = ("nvidia-cuda-mps", "gnome-remote-de", "snapd-desktop", "nxnode", "dcvagent")


@dataclass(frozen=True)
class _Device:
    """A card, or a MIG instance of one, as NVML lists it."""

    handle: Any
    uuid: str
    name: str
    instances: "tuple[_Device, ...] | None" = None  # of a card in MIG mode


def visible_gpus() -> tuple[Gpu, ...]:
    """The GPUs in `torch.cuda`'s order, AMD's included. Empty with no driver."""
    with session() as present:
        return rocm_gpus() or (tuple(map(_describe, _visible())) if present else ())


def busy_gpus(count: int) -> list[str]:
    """A description of each of the first `count` visible GPUs that another job is using.

    Ask before our ranks start CUDA: in a container NVML gives the host's process ids, by which
    we cannot know our own.
    """
    with session() as present:
        devices = _visible()[:count] if present else []
        return [
            f"GPU {index} ({device.name}) {use}"
            for index, device in enumerate(devices)
            if (use := _other_use(device))
        ]


def _describe(device: _Device) -> Gpu:
    memory = ask(pynvml.nvmlDeviceGetMemoryInfo, device.handle)
    # A card with no memory of its own shares the host's.
    total = psutil.virtual_memory().total if memory is None else memory.total
    return Gpu(name=device.name, memory_bytes=total)


def _visible() -> list[_Device]:
    """The devices that CUDA would show, in its order."""
    indices = range(ask(pynvml.nvmlDeviceGetCount) or 0)
    cards = _devices([ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in indices])
    chosen = _choose(cards, os.environ.get("CUDA_VISIBLE_DEVICES"))
    # A process sees one MIG instance, and then no whole card.
    instances = [each for device in chosen for each in device.instances or ()]
    if instances:
        return instances[:1]
    # NVML counts by bus, and CUDA fastest first: that differs only among unlike cards.
    if chosen and len({card.name for card in cards}) > 1 and (uuids := cuda_uuids()):
        chosen = _choose(cards, ",".join(uuids)) or chosen
    return [device for device in chosen if device.instances is None]


def _devices(handles: list[Any], whole: bool = True) -> list[_Device]:
    """Describes the devices with these NVML handles. `whole` is False for MIG instances."""
    return [
        _Device(
            handle,
            uuid=ask(pynvml.nvmlDeviceGetUUID, handle) or "",
            name=ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
            instances=_instances(handle) if whole else None,
        )
        for handle in handles
        if handle is not None
    ]


def _instances(card: Any) -> tuple[_Device, ...] | None:
    """The card's MIG instances, or None if it is not in MIG mode."""
    mode = ask(pynvml.nvmlDeviceGetMigMode, card)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return None
    slots = range(ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0)
    handles = [ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot) for slot in slots]
    return tuple(_devices(handles, whole=False))


def _choose(cards: list[_Device], listed: str | None) -> list[_Device]:
    """The cards that a value of CUDA_VISIBLE_DEVICES selects.

    As in CUDA, the list ends at the first entry that names no card, and a repeated card makes it
    empty.
    """
    if listed is None:
        return cards
    chosen: list[_Device] = []
    for entry in listed.split(","):
        named = _named(cards, entry.strip())
        if len(named) != 1:
            break
        if named[0] in chosen:
            return []
        chosen += named
    return chosen


def _named(cards: list[_Device], entry: str) -> list[_Device]:
    """The cards that one entry of CUDA_VISIBLE_DEVICES names, by index or by the start of a
    UUID."""
    if index := re.match(r"\d+", entry):
        return [card for number, card in enumerate(cards) if number == int(index[0])]
    if entry.startswith("MIG-GPU-"):  # the older form, MIG-GPU-<card>/<instance>/<instance>
        entry = entry.removeprefix("MIG-").partition("/")[0]
    if entry.startswith("GPU-"):
        return [card for card in cards if card.uuid.startswith(entry)]
    # A MIG instance is given as its card, with only that instance in it.
    return [
        _Device(card.handle, instance.uuid, card.name, instances=(instance,))
        for card in cards
        for instance in card.instances or ()
        if entry.startswith("MIG-") and instance.uuid.startswith(entry)
    ]


def _other_use(device: _Device) -> str | None:
    """How another job is using the GPU, if one is."""
    listed = ask(pynvml.nvmlDeviceGetComputeRunningProcesses, device.handle) or []
    drawing = ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, device.handle) or []
    desktop = {process.pid for process in drawing}
    if jobs := {process.pid for process in listed if not _is_service(process)} - desktop:
        others = sorted(jobs - _our_pids())
        return f"is in use by process {', '.join(map(str, others))}" if others else None
    rates = ask(pynvml.nvmlDeviceGetUtilizationRates, device.handle)
    if rates is not None and rates.gpu >= _BUSY_PERCENT:
        return f"is {rates.gpu}% busy"
    memory = ask(pynvml.nvmlDeviceGetMemoryInfo, device.handle)
    if memory is not None and memory.used >= max(_BUSY_BYTES, memory.total // 10):
        return f"has {memory.used / 2**30:.0f} GiB in use"
    return None


def _is_service(process: Any) -> bool:
    """Whether it is an MPS server or a desktop's daemon, which NVML lists even on an idle GPU.

    In a container such a process has no name, and is known by its small size.
    """
    if 0 < (process.usedGpuMemory or 0) < _SERVICE_BYTES:
        return True
    name = ask(pynvml.nvmlSystemGetProcessName, process.pid) or ""
    return os.path.basename(name).startswith(_SERVICES)


def _our_pids() -> set[int]:
    """This process and its descendants; under torchrun, the node's other ranks too."""
    root = psutil.Process(os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None)
    return {root.pid, *(child.pid for child in root.children(recursive=True))}
