"""The entry point of `ddp-bench run --tune` in each process of the job."""

from types import FrameType

from ddp_bench.training import hook, watcher


def start_tuning() -> None:
    watcher.start_watching()
    hook.listen(lambda loader, start: start(), _on_build)


def _on_build(loader: hook.Loader, frame: FrameType) -> None:
    """The tuner is slow to import, and a spawned worker never needs it."""
    from ddp_bench.training.adaptive.attach import tune_every_loader

    tune_every_loader()
