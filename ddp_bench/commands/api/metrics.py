"""`metrics`: the training loader's recent figures, for any logger."""

import sys


def metrics() -> dict[str, float]:
    """Gives this rank's figures for its training loader over the last few seconds, for any logger.

    It never blocks, so you can call it at every step: `wandb.log(ddp_bench.metrics())`.

    Returns:
        A dict with `data/wait` (the share of the time spent waiting for batches),
        `data/samples_per_s` and `data/num_workers`. Batches of token sequences add
        `data/tokens_per_s` and `data/padding`. It is empty unless the job runs under
        `ddp-bench run` or has an `adaptive` loader.
    """
    # If the watcher has not been imported, nothing is being watched, and importing it would only
    # cost time.
    watcher = sys.modules.get("ddp_bench.job.in_rank.watcher")
    monitor = watcher and watcher.training_monitor()
    return monitor.recent_metrics() if monitor else {}
