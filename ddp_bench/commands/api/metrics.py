"""`metrics`: the training loader's recent figures, for any logger."""

import sys


def metrics() -> dict[str, float]:
    """This rank's wait for data, samples/s and workers over the last few seconds, such as
    `{"data/wait": 0.41, "data/samples_per_s": 1830.0, "data/num_workers": 8}`.

    It never blocks. It is empty without `ddp-bench run` or an `adaptive` loader.
    """
    watcher = sys.modules.get("ddp_bench.job.in_rank.watcher")
    monitor = watcher and watcher.training_monitor()
    return monitor.recent_metrics() if monitor else {}
