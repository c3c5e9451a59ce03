"""Measure and tune PyTorch DataLoader settings inside real DDP jobs.

Public: the names below, `ddp_bench.samplers`, `ddp_bench.integrations` and the pytest fixture
`loader_benchmark`. All else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ddp_bench.commands.api.adaptive import adaptive
    from ddp_bench.commands.api.audit import audit
    from ddp_bench.commands.api.autotune import autotune
    from ddp_bench.commands.api.compare import compare
    from ddp_bench.commands.api.metrics import metrics
    from ddp_bench.commands.api.sweep import sweep

__all__ = ["adaptive", "audit", "autotune", "compare", "metrics", "sweep"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `--help` and the pytest plugin never pay for torch.
    if name in __all__:
        return getattr(import_module(f"ddp_bench.commands.api.{name}"), name)
    if name in ("samplers", "integrations"):
        return import_module(f"ddp_bench.{name}")
    raise AttributeError(f"module 'ddp_bench' has no attribute {name!r}")
