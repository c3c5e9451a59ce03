"""Measures `run --tune` on a two-rank ImageFolder script that has no workers, in 4 minutes.

Under `run --tune` its losses must be those of the script alone, bit for bit. With `--min-workers 2`
its rate is set beside the best fixed worker count. All copies stay alive and take turns of one
epoch, and the first epoch is left out of the rates. The step's time on a device is emulated.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Listener
from pathlib import Path
from statistics import harmonic_mean

from tabulate import tabulate

from bench.common import results
from ddp_bench.trials.datasets.imagenet_style import ensure_images

SCRIPT = Path(__file__).with_name("image_folder_job.py")
EPOCHS = 6
# Each version's num_workers, and the flags of `run` if it is under that.
VERSIONS = {f"stock, {count} workers": (count, []) for count in (0, 1, 2, 4)} | {
    "--tune": (0, ["--tune"]),
    "--tune --min-workers 2": (0, ["--tune", "--min-workers", "2"]),
}


@contextlib.contextmanager
def started(workers, flags):
    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket") as listener:
        run = [sys.executable, "-m", "ddp_bench", "run", "--out", folder, *flags, "--"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
        command = [*torchrun, SCRIPT, ensure_images(), str(workers), listener.address]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with (
            subprocess.Popen(run + command if flags else command, env=environment),
            listener.accept() as turns,
        ):
            yield turns
            turns.send(None)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    results.compile_package()
    rates, losses = ({name: [] for name in VERSIONS} for _ in range(2))
    with contextlib.ExitStack() as stack:
        jobs = {name: stack.enter_context(started(*how)) for name, how in VERSIONS.items()}
        for epoch in range(EPOCHS):
            for name in list(jobs)[:: -1 if epoch % 2 else 1]:
                jobs[name].send(epoch)
                rate, epoch_losses = jobs[name].recv()
                rates[name].append(rate)
                losses[name] += epoch_losses
    later = {name: harmonic_mean(own[1:]) for name, own in rates.items()}
    best = max(rate for name, rate in later.items() if name.startswith("stock"))
    rows = [
        {
            "version": name,
            "samples/s": later[name],
            "share of the best stock rate": later[name] / best,
            "has the losses of the script alone": losses[name] == losses["stock, 0 workers"],
        }
        for name in VERSIONS
    ]
    print(tabulate(rows, "keys", floatfmt=".3f"))
    results.save("min-workers", {"step": "emulated", "summary": rows, "epochs": rates})


if __name__ == "__main__":
    main()
