import mmap
import multiprocessing

from ddp_bench.base.telemetry.peak_memory import peak_private_bytes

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
