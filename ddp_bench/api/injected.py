"""What each process of a user's command runs once it has imported torch. See `process.injection`.

Every mode imports only what it needs, since each rank and each spawned worker pays for that.
"""

import os
from types import FrameType

from ddp_bench.hooks import interception
from ddp_bench.process.injection import Mode


def start(mode: Mode) -> None:
    if mode == "take over":
        from ddp_bench.executors import takeover

        takeover.start()
        return
    from ddp_bench.monitor.watcher import start_watching

    start_watching()
    if mode == "tune":
        interception.listen(lambda loader, start: start(), _tune)


def _tune(loader: interception.Loader, frame: FrameType) -> None:
    from ddp_bench.live.attach import tune_every_loader

    tune_every_loader(int(os.environ.get("DDP_BENCH_DECODED_CACHE") or 0) or None)
