"""`adaptive`: a loader that retunes itself while it feeds the training."""

import logging
import sys
import traceback
from typing import TypeVar

from torch.utils.data import DataLoader

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.parsing import parse_bytes
from ddp_bench.job.tuner.report import TuningReport
from ddp_bench.loader.inspection import loaders, wrappers

AnyLoader = TypeVar("AnyLoader")
_log = logging.getLogger("ddp_bench")


def adaptive(
    loader: AnyLoader, max_memory: int | str | None = None, decoded_cache: int | str | None = None
) -> AnyLoader:
    """Has `loader` change `num_workers` and `prefetch_factor` as the job runs, and returns it.

    It begins with the loader's own settings, and changes them only if they have two or more
    workers. The batches then keep their samples and their order, but their random augmentations
    differ from an untuned run's. Any other loader gives exactly the batches that it would have
    given, and gets advice. `loader.tuning_report` holds the changes and the advice so far.

    Args:
        loader: A DataLoader, or a wrapper around one, such as Accelerate's.
        max_memory: Bytes, or a size such as "4GB", for this loader's workers and queues over all
            ranks of a node. The default is a safe share of what is free.
        decoded_cache: The memory for each node, such as "200GB", that may hold decoded images,
            video frames and audio, so that later epochs need not decode them again. The default
            is none.

    Returns:
        The same loader. Its `tuning_report` has `given` (the script's settings), `settings` (those
        in use), `recommended` (those to write into the script), `gain` (the measured speed-up, or
        None), `changes`, `notes` (what was left alone, and why) and `decoded_cache`.

    Raises:
        ValueError: `loader` holds no DataLoader, or a size is wrong or does not fit in memory.
    """
    inner = wrappers.unwrap(loader)
    if not issubclass(type(inner), DataLoader):
        raise UserError(
            f"adaptive() needs a DataLoader, and got {type(loader).__name__}. Build the "
            "DataLoader first: adaptive(DataLoader(dataset, batch_size=...))."
        )
    limit = None if max_memory is None else parse_bytes(max_memory, "max_memory")
    if limit == 0:
        raise UserError("max_memory must be above 0. Leave it out for the default.")
    cache_bytes = None if decoded_cache is None else parse_bytes(decoded_cache, "decoded_cache")
    given = loaders.settings_of(inner)
    report = TuningReport(given, given, given)
    if sys.platform == "linux":
        from ddp_bench.job.tuner.attach import make_adaptive
        from ddp_bench.job.tuner.decoded_cache import has_cache
        from ddp_bench.loader.decoded.node import check_size
        from ddp_bench.loader.hooks.loader_names import call_site

        if cache_bytes is not None and not has_cache():
            check_size(cache_bytes, "decoded_cache")
        name = call_site([frame for frame, _ in traceback.walk_stack(sys._getframe())])
        report = make_adaptive(inner, name, report, limit, cache_bytes)
    else:
        report.notes.append("Its settings stay as they are: retuning needs Linux.")
        _log.warning("ddp-bench: %s", report.notes[0])
    vars(inner)["tuning_report"] = vars(loader)["tuning_report"] = report
    return loader
