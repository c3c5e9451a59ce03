"""The hardware, limits and software that a figure was measured on."""

import hashlib
import re

from ddp_bench.base.records.base import Record


class Gpu(Record):
    """A GPU's model and memory."""

    name: str
    memory_bytes: int


class Machine(Record):
    """One node's hardware, as far as the job may use it. The host name is never recorded."""

    cpu: str
    cores: float  # the least of affinity, the cgroup's quota and Slurm's allocation
    memory_bytes: int  # the least of RAM, the cgroup's limit and Slurm's allocation
    shm_bytes: int
    gpus: tuple[Gpu, ...] = ()

    @property
    def id(self) -> str:
        """The name of the folder that holds this machine's runs, such as `cpu-2c-600b9483`.

        Sizes are rounded, since a reboot moves them by a few megabytes.
        """
        sizes = round(self.memory_bytes / 2**30), f"{self.shm_bytes / 2**20:.1e}"
        names = [gpu.name for gpu in self.gpus]
        digest = hashlib.sha256(repr((self.cpu, self.cores, sizes, names)).encode()).hexdigest()
        cards = f"{len(names)}x-{names[0]}" if names else "cpu"
        return re.sub(r"[^a-z0-9.]+", "-", f"{cards}-{self.cores:g}c-{digest[:8]}".lower())


class Software(Record):
    """The versions and environment variables that can change a loader's speed."""

    versions: dict[str, str]  # python, torch, torchvision, pillow, ddp_bench, driver, kernel, ...
    environment: dict[str, str]  # known settings only: NCCL_*, OMP_* and the like
