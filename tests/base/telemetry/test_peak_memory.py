import mmap
import multiprocessing

from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.base.telemetry.peak_memory import OwnPeak, peak_private_bytes

MIB = 2**20


def use_and_free(channel):
    with mmap.mmap(-1, 100 * MIB, flags=mmap.MAP_PRIVATE) as memory:
        memory[::4096] = b"x" * (len(memory) // 4096)
    channel.send("freed")
    channel.recv()


def test_memory_that_a_fork_has_freed_counts_and_its_parents_does_not():
    parents = b"x" * (200 * MIB)
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=use_and_free, args=(theirs,))
    worker.start()
    ours.recv()
    peak = peak_private_bytes(worker.pid)
    ours.send("leave")
    worker.join()
    assert 95 * MIB < peak < len(parents)
    assert peak_private_bytes(worker.pid) is None


def test_a_worker_is_read_again_only_after_it_has_grown():
    def readings():
        peak = OwnPeak(is_known=False)
        first, unchanged = peak.read(), peak.read()
        kept = b"x" * (100 * MIB)
        return first, unchanged, peak.read() - first, len(kept)

    first, unchanged, growth, size = run_isolated(readings, 60)
    assert first > 0 and unchanged == 0
    assert growth > 0.9 * size


def test_a_later_worker_is_read_once_it_has_copied_its_parents_pages():
    parents = bytearray(b"x" * (100 * MIB))

    def readings():
        peak = OwnPeak(is_known=True)
        unchanged = peak.read()
        parents[::4096] = b"y" * (len(parents) // 4096)
        return unchanged, peak.read()

    unchanged, copied = run_isolated(readings, 60)
    assert unchanged == 0 and copied > 95 * MIB
