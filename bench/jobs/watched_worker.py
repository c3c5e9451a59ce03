"""A job whose one worker is always busy. It knows nothing of ddp_bench.

The worker spins on the clock and naps, so every moment that is taken from it shows as a gap. It
prints the gaps and the CPU time of its other threads, as a share of its time.
"""

import sys
import time

from torch.utils.data import DataLoader

SAMPLE_S, NAP_S, GAP_S = 0.005, 0.001, 3e-6


class Spinning:
    def __init__(self, seconds):
        self.length, self.lost_s, self.began = int(seconds / SAMPLE_S), 0.0, None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index <= 64:  # the start does not count
            self.began = self.last = time.perf_counter()
            self.lost_s = time.thread_time() - time.process_time()
        until = time.perf_counter() + SAMPLE_S
        while (now := time.perf_counter()) < until:
            self.lost_s += now - self.last if now - self.last > GAP_S else 0.0
            self.last = now
        time.sleep(NAP_S)
        self.last = time.perf_counter()
        return (self.lost_s + time.process_time() - time.thread_time()) / (now - self.began)


if __name__ == "__main__":
    *_, last = DataLoader(Spinning(float(sys.argv[1])), batch_size=8, num_workers=1)
    print(float(last[-1]))
