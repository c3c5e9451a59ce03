"""A pipeline whose cost is ddp_bench's own code, for this project's gate.

    ddp-bench compare bench/gate_self.py:harness --base-ref main

`compare` measures both versions with the working tree's ddp_bench, so a factory that imported it
would time the same code twice. Here each sample is a request to a helper process, which imports
the ddp_bench beside this file, and so that of its own version.
"""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class Observations:
    """Each sample is one whole observation of a short epoch of free batches."""

    helper = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if Observations.helper is None:
            Observations.helper = subprocess.Popen(
                [sys.executable, __file__],
                env={**os.environ, "PYTHONPATH": str(ROOT)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        print(file=self.helper.stdin, flush=True)
        return float(self.helper.stdout.readline())


def harness():
    from torch.utils.data import DataLoader

    Observations()[0]  # starts the helper in the rank, where every run of the loader finds it
    return DataLoader(Observations(), batch_size=1)


def serve():
    import ddp_bench
    from ddp_bench.base.records.case import Case, StepSpec
    from ddp_bench.base.records.settings import Settings
    from ddp_bench.trials.engine.trial_runner import TrialRunner
    from ddp_bench.trials.ranks.local import LocalExecutor

    assert Path(ddp_bench.__file__).parents[1] == ROOT, ddp_bench.__file__
    case = Case(dataset="free", world_size=1, batch_size=1, step=StepSpec())
    with closing(LocalExecutor(1)) as executor:
        runner = TrialRunner(executor, case, lambda: range(1000))
        for _ in sys.stdin:
            print(runner.observe(Settings(), 60).samples_per_s, flush=True)


if __name__ == "__main__":
    serve()
