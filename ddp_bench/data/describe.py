"""Describes one rank's loader."""

from ddp_bench.data import attributes, loaders
from ddp_bench.data.loaders import Loader
from ddp_bench.schema.loader_spec import LoaderSpec
from ddp_bench.telemetry.usage import this_rank


def describe(loader: Loader, is_users: bool) -> LoaderSpec:
    dataset = loader.dataset
    try:
        samples = len(dataset)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        samples = None
    return LoaderSpec(
        place=this_rank(),
        own_settings=loaders.settings_of(loader) if is_users else None,
        batch_size=loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
        epoch_batches=loaders.batches_in(loader),
        samples=samples,
        stream=loaders.is_stream(loader),
        start_method=loaders.start_method(loader),
        needs_workers=bool(loader.timeout or loader.multiprocessing_context),
        stale_epoch=attributes.stale_epoch(dataset),
        handles=tuple(attributes.held_handles(dataset)) if loaders.is_stream(loader) else (),
        object_bytes=attributes.object_bytes(dataset),
    )
