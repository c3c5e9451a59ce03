"""What share of a busy worker's time does `run` take? `python -m bench.jobs.sampling_cost`.

The worker lives for 6 s. A longer-lived one is sampled less often.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.common.results import compile_package, save
from bench.jobs.watching_cost import with_error

SCRIPT = Path(__file__).with_name("watched_worker.py")
LAUNCHES, SECONDS = 4, 5


def lost_share(*watcher):
    with tempfile.TemporaryDirectory() as folder:
        line = *watcher, sys.executable, SCRIPT, str(SECONDS)
        return float(subprocess.run(line, cwd=folder, capture_output=True, check=True).stdout)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    compile_package()
    run = sys.executable, "-m", "ddp_bench", "run", "--"
    shares = [lost_share(*run) - lost_share() for _ in range(LAUNCHES)]
    save("sampling-cost", figures := {"worker_cost": with_error(shares), "launches": shares})
    print(figures)
