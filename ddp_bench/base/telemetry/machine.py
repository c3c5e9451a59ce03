"""Describing this node, with nothing that would identify it or its user."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

from ddp_bench.base.records.machine import Machine, Software
from ddp_bench.base.suppression import suppress
from ddp_bench.base.telemetry import limits
from ddp_bench.base.telemetry.gpus import visible_gpus
from ddp_bench.base.telemetry.nvml import driver_version

_PACKAGES = ("ddp_bench", "torch", "torchvision", "numpy", "pillow")
# The environment variables that can change a loader's speed. Only these are stored.
_KNOWN = re.compile(
    r"(NCCL|TORCH_NCCL|GLOO|OMP|GOMP|KMP|MKL|OPENBLAS|NUMEXPR|MALLOC)_\w+"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING|MODULE_LOADING)"
    r"|PYTORCH_(CUDA_)?ALLOC_CONF|TOKENIZERS_PARALLELISM|TORCH_DISTRIBUTED_DEBUG"
)
# Of those, a variable is still left out if its name or its value could identify someone.
_PRIVATE_NAME = re.compile(
    r"(?<!^)TOKEN|SECRET|PASS|KEY|AUTH|CRED|USER|HOST|ADDR|IFNAME|HCA|FILE|PATH|DIR$|_ID$|URL"
)
# A slash, an @, a UUID, an IPv6 address, or anything dotted like a host name or an IPv4 address.
_PRIVATE_VALUE = re.compile(r"[/\\@]|GPU-|MIG-|::|(\w+:){3}|\.[A-Za-z]|\d+\.\d+\.\d+\.\d+")


def this_machine() -> Machine:
    """This node's hardware, as far as the job may use it."""
    return Machine(
        cpu=_cpu_name(),
        cores=limits.usable_cores(),
        memory_bytes=limits.memory_limit(),
        shm_bytes=limits.shm_size(),
        gpus=visible_gpus(),
    )


def this_software() -> Software:
    """The installed versions, and the environment variables that matter to a loader's speed."""
    versions = {"python": platform.python_version(), "kernel": platform.release()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if driver := driver_version():
        versions["driver"] = driver
    environment = {
        name: value
        for name, value in sorted(os.environ.items())
        if _KNOWN.fullmatch(name)
        and not _PRIVATE_NAME.search(name)
        and not _PRIVATE_VALUE.search(value)
    }
    return Software(versions=versions, environment=environment)


def _cpu_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() == "model name":
                return " ".join(value.split())
            if key.strip() == "CPU part":  # ARM gives no name
                return f"{platform.machine()} {value.strip()}"
    return platform.machine()
