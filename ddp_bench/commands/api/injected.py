"""What each process of a user's command runs once it has imported torch. See `process.injection`.

Every mode imports only what it needs, since each rank and each spawned worker pays for that.
"""

import os
from types import FrameType

from ddp_bench.base.logs import log_to_stderr
from ddp_bench.base.process.injection import Mode
from ddp_bench.loader.hooks import interception


def start(mode: Mode) -> None:
    """Hooks into this process's DataLoaders, to take the job over, to watch it or to tune it."""
    log_to_stderr()
    if mode == "take over":
        from ddp_bench.trials.ranks import takeover

        takeover.start()
        return
    from ddp_bench.job.in_rank.watcher import start_watching

    start_watching()
    if count := int(os.environ.get("DDP_BENCH_MIN_WORKERS") or 0):
        from ddp_bench.job.in_rank.min_workers import MinWorkers

        min_workers = MinWorkers(count, os.environ.get("DDP_BENCH_LOADER"))
        interception.listen(on_build=min_workers.on_build)
    if mode == "tune":
        interception.listen(on_build=_tune)


def _tune(loader: interception.Loader, frame: FrameType) -> None:
    """Called as each loader is built, so that the tuner is imported only where there is one."""
    from ddp_bench.job.tuner.attach import tune_every_loader

    tune_every_loader(int(os.environ.get("DDP_BENCH_DECODED_CACHE") or 0) or None)
