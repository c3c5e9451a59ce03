"""`adaptive`: a loader that retunes itself while it feeds the training."""

import logging
import sys
import traceback
from typing import TypeVar

from torch.utils.data import DataLoader

from ddp_bench.data import loaders, wrappers
from ddp_bench.errors import UserError
from ddp_bench.training.adaptive.report import TuningReport
from ddp_bench.training.loader_names import call_site

AnyLoader = TypeVar("AnyLoader")
_log = logging.getLogger("ddp_bench")


def adaptive(loader: AnyLoader, max_memory: int | None = None) -> AnyLoader:
    """Has `loader` change its workers, prefetching and pinning as the job runs, and returns it.

    It begins with the loader's own settings. Batches keep their order, and random augmentations
    follow the batch and not the worker. `loader.tuning_report` holds the evidence so far.

    Args:
        loader: A DataLoader, or a wrapper around one, such as Accelerate's.
        max_memory: Bytes for this loader's workers and queues, over all ranks of a node. The
            default is a safe share of what is free.
    """
    inner = wrappers.unwrap(loader)
    if not issubclass(type(inner), DataLoader):
        raise UserError(
            f"adaptive() needs a DataLoader, and got {type(loader).__name__}. Build the "
            "DataLoader first: adaptive(DataLoader(dataset, batch_size=...))."
        )
    if max_memory is not None and (type(max_memory) not in (int, float) or not max_memory > 0):
        raise UserError(f"max_memory must be a positive number of bytes, not {max_memory!r}.")
    given = loaders.settings_of(inner)
    report = TuningReport(given, given, given)
    if sys.platform == "linux":
        from ddp_bench.training.adaptive.attach import make_adaptive

        name = call_site([frame for frame, _ in traceback.walk_stack(sys._getframe())])
        report = make_adaptive(inner, name, report, max_memory)
    else:
        report.notes.append("Its settings stay as they are: retuning needs Linux.")
        _log.warning("ddp-bench: %s", report.notes[0])
    vars(inner)["tuning_report"] = vars(loader)["tuning_report"] = report
    return loader
