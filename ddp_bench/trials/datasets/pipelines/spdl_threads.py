"""SPDL's threads in place of a DataLoader's processes, over the `tensor` pipeline's dataset.

Call `torch.set_num_threads(1)` first, as a DataLoader's workers do.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from spdl.pipeline import PipelineBuilder
from torch.utils.data import default_collate


def batches(
    dataset: Any, batch_sampler: Iterable[list[int]], threads: int, prefetch: int, pin: bool
) -> Iterator[Any]:
    def make_batch(indices: list[int]) -> Any:
        batch = default_collate([dataset[index] for index in indices])
        return [part.pin_memory() for part in batch] if pin else batch

    builder: Any = PipelineBuilder()
    builder.add_source(batch_sampler)
    builder.pipe(make_batch, concurrency=threads, output_order="input")
    builder.add_sink(buffer_size=max(1, threads * (prefetch - 1)))
    # By default SPDL drops a batch that raises, and goes on.
    pipeline = builder.build(num_threads=threads, max_failures=0, use_thread_output_queue=True)
    with pipeline.auto_stop():
        yield from pipeline
