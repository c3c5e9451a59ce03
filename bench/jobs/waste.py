"""Checks `run`'s tokens and padding against a job's own count, and times `report FOLDER`.

It takes about two minutes. The folders hold copies of the runs that the first part stored.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.common import results
from ddp_bench.results.store.runs import load_run, runs_in

SCRIPT = Path(__file__).with_name("token_job.py")
TOOL = [sys.executable, "-m", "ddp_bench"]


def watched(out, *arguments):
    """The stored run, and its figures beside the job's own."""
    command = [*TOOL, "run", "--out", out, "--", sys.executable, SCRIPT, *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output(command, text=True, env=environment)
    own, run = json.loads(printed.splitlines()[-1]), load_run(runs_in(out)[-1])
    return run, {
        "error in tokens/s": run.trials[0].tokens_per_s / own["tokens_per_s"] - 1,
        "padding": run.trials[0].padding,
        "padding by the job's count": own["padding"],
        "tokens/s by the job's count": own["tokens_per_s"],
    }


def tokens(out):
    run, before = watched(out, "trainer")
    advice = next(each for each in run.diagnoses[0].what_ifs if each.kind == "group_by_length")
    _, after = watched(out, "trainer", re.search(r"\w+=\S+", advice.change)[0])
    predicted = {"padding predicted": advice.padding, "most gain predicted": advice.gain}
    return {
        "Trainer": before,
        "Trainer, following the advice": after | predicted,
        "packed loop": watched(out, "packed")[1],
    }


def ranking(stored, folder, count):
    documents = [json.loads((run / "run.json").read_text()) for run in runs_in(stored)]
    for number in range(count):
        (run := folder / f"machine-{number % 20}" / f"run-{number}").mkdir(parents=True)
        document = documents[number % len(documents)] | {"slurm_job_name": f"job-{number % 200}"}
        (run / "run.json").write_text(json.dumps(document))
    began = time.monotonic()
    process = subprocess.Popen([*TOOL, "report", folder], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit("report failed")
    return {"seconds": time.monotonic() - began, "peak_memory_bytes": 1024 * usage.ru_maxrss}


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    results.compile_package()
    with tempfile.TemporaryDirectory() as name:
        figures = tokens(stored := Path(name, "stored"))
        for count in (1000, 10_000):
            figures[f"{count:,} runs"] = ranking(stored, Path(name, str(count)), count)
    print(json.dumps(figures, indent=1))
    results.save("waste", figures)


if __name__ == "__main__":
    main()
