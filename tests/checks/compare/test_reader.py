"""What one version reports of a stretch of batches."""

from torch.utils.data import DataLoader

from bench.common.pipelines import Waits
from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.checks.compare.reader import _read_stretch
from ddp_bench.checks.compare.readings import Stretch


def test_the_stack_sampler_is_not_taken_for_a_thread_of_the_pipeline():
    loader = DataLoader(Waits(0.01, length=64), batch_size=8)
    reading = run_isolated(lambda: _read_stretch(loader, 0, Stretch(0, 64), lambda: None), 60)
    assert reading.samples == 64 and reading.stacks.wait_s
    assert reading.other_cpu_s < 0.1 * reading.cpu_s
