"""AMD GPUs. A ROCm build of torch drives them through `torch.cuda`, and NVML cannot see them."""

import json
import re
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ddp_bench.base.records.machine import Gpu

_LIST_GPUS = """
import json, torch
found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps([{"name": gpu.name, "memory_bytes": gpu.total_memory} for gpu in found]))
"""


@cache
def rocm_gpus() -> tuple[Gpu, ...]:
    """What torch sees, if it is a ROCm build. It is asked in another process, which takes seconds,
    so that this one neither imports torch nor starts the GPU's runtime."""
    if not _torch_is_rocm():
        return ()
    command = [sys.executable, "-c", _LIST_GPUS]
    try:
        done = subprocess.run(command, capture_output=True, timeout=120, check=True)
        return tuple(Gpu(**gpu) for gpu in json.loads(done.stdout.splitlines()[-1]))
    except Exception:
        return ()


def _torch_is_rocm() -> bool:
    spec = find_spec("torch")
    version = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    text = version.read_text() if version and version.is_file() else ""
    return bool(re.search(r"^hip\b.*= *['\"]", text, re.MULTILINE))
