"""DDP's communication hooks, timed.

DDP refuses a hook whose annotations are strings, so this file must not postpone them.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import GradBucket
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.futures import Future

from ddp_bench.base.errors import UserError
from ddp_bench.loader.inspection.factories import load_callable
from ddp_bench.trials.steps.device import Spans

Hook = Callable[[Any, GradBucket], Future[torch.Tensor]]

_BUILT_IN: dict[str, Hook] = {
    "none": default_hooks.allreduce_hook,
    "fp16": default_hooks.fp16_compress_hook,
    "bf16": default_hooks.bf16_compress_hook,
}


def timed_hook(name: str, spans: Spans) -> Hook:
    """The named hook, which also records how long each bucket takes from ready to averaged."""
    hook = _find(name)

    def timed(state: Any, bucket: GradBucket) -> Future[torch.Tensor]:
        close = spans.open()
        pending = hook(state, bucket)
        if not hasattr(pending, "then"):
            raise UserError(
                f"{name} returned {type(pending).__name__}: a hook must return a Future[Tensor]."
            )

        # On CUDA this runs at once, on a stream that waits for the all-reduce.
        def finish(done: Future[torch.Tensor]) -> torch.Tensor:
            close()
            return done.value()

        return pending.then(finish)

    return timed


def _find(name: str) -> Hook:
    """One of torch's hooks by its short name, or the user's own from `file.py:hook`."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if ":" not in name:
        raise UserError(f"There is no hook {name!r}: use none, fp16, bf16 or file.py:hook.")
    hook = load_callable(name)
    try:
        inspect.signature(hook).bind(None, None)
    except TypeError:
        raise UserError(f"{name} cannot be a hook: it must take (state, bucket).") from None
    return hook
