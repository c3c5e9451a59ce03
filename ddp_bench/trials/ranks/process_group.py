"""Making this process a rank of a real process group."""

import os
import socket
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from ddp_bench.base.errors import UserError
from ddp_bench.base.process.heartbeat import Heartbeat
from ddp_bench.trials.measure.rank import Rank
from ddp_bench.trials.ranks.control_group import FOR_EVER_S, ControlGroup


def join(
    store: dist.Store, control: ControlGroup, cuda: bool, scratch: Path, heartbeat: Heartbeat
) -> Rank:
    """Starts the default process group, because that is where users' factories look."""
    device = claim_gpu(control) if cuda else torch.device("cpu")
    dist.init_process_group(
        "nccl" if cuda else "gloo",
        store=dist.PrefixStore("default", store),
        rank=control.rank,
        world_size=control.size,
        timeout=timedelta(seconds=FOR_EVER_S),
    )
    return Rank(control, device, scratch, heartbeat, has_script=False)


def claim_gpu(control: ControlGroup) -> torch.device:
    """Sets this rank's device. Every rank raises if one has no GPU, or two have the same."""
    device, gpus = control.agree(_own_gpu, _identify)
    for rank, gpu in enumerate(gpus):
        if (first := gpus.index(gpu)) != rank:
            raise UserError(
                f"Ranks {first} and {rank} would share a GPU, which NCCL refuses: start no more "
                "ranks on a node than it has GPUs, or use --emulate, which needs none."
            )
    return device


def _own_gpu() -> torch.device:
    if not torch.cuda.is_available():
        built = torch.version.cuda
        cause = f"check that the driver supports CUDA {built}" if built else "install a CUDA build"
        raise UserError(
            f"The job has a GPU, but torch {torch.__version__} cannot use one here: {cause}, or "
            "use --emulate, which needs none."
        )
    # A launcher may show each rank only its own GPU.
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _identify(device: torch.device) -> tuple[str, str, str]:
    """What tells one GPU from every other in the job: its host, UUID and bus id."""
    gpu = torch.cuda.get_device_properties(device)
    return socket.gethostname(), str(gpu.uuid), str(getattr(gpu, "pci_bus_id", ""))
