"""Does `run` name a planted cause, its line and its gain? Steps sleep for 10 ms.

Each job runs under `run`. Then it runs alone, in turns: as it is, with the cause mended, and with
the recommended settings if those are others. It takes about 15 minutes.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

from tabulate import tabulate

from bench.common import results
from bench.jobs import planted_jobs
from bench.jobs.planted_jobs import JOBS, LINES
from ddp_bench.results.store.runs import load_run, runs_in

SCRIPT = Path(planted_jobs.__file__)
WHERE = {
    text.rpartition("  # ")[2]: f"{SCRIPT.name}:{number}"
    for number, text in enumerate(SCRIPT.read_text().splitlines(), 1)
}
HELPED = "pyav", "child", "pool", "http"  # the job keeps no account of these lines' time
TURNS, TURN_S = 2, 2.0
WARM_UP_S = 1.2  # a new worker's first garbage collection copies all the pages that it inherited


def watched(job, folder):
    with tempfile.TemporaryDirectory() as out:
        run = [sys.executable, "-m", "ddp_bench", "run", "--out", out, "--"]
        done = subprocess.run([*run, sys.executable, SCRIPT, job, folder], capture_output=True)
        if done.returncode or not runs_in(Path(out)):
            sys.exit(done.stderr.decode())
        return load_run(runs_in(Path(out))[0]), json.loads(done.stdout)["shares"]


def rate(job, folder, mended, settings):
    warnings.simplefilter("ignore")
    loader = JOBS[job][0](folder, mended)
    vars(loader.pipeline[0] if hasattr(loader, "pipeline") else loader).update(settings)
    return planted_jobs.train(loader, TURN_S, WARM_UP_S)


def gains(job, folder, settings, mended=True):
    """Of mending the cause, and of the settings. Each turn has a fresh process."""
    versions = [(False, {}), (mended, {}), *[(False, settings)] * bool(settings)]
    rates = [0.0] * len(versions)
    for _ in range(TURNS):
        for number, version in enumerate(versions):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                rates[number] += process.submit(rate, job, folder, *version).result()
    return [each / rates[0] for each in rates[1:]]


def judged(job, folder):
    _, kind, mark = JOBS[job]
    run, shares = watched(job, folder)
    (found,), (pick,) = run.diagnoses, run.recommendations
    at_the_line = found.where == WHERE[mark] if mark in WHERE else (mark or "") in found.findings[0]
    stages = found.breakdown.stages
    errors = [
        sum(stage.share for stage in stages if stage.where == WHERE[line]) - shares[line]
        for line in LINES[:-1]
        if shares[line] and stages and mark not in HELPED
    ]
    remedy = next(
        (w for w in found.what_ifs if (w.cause, w.where) == (found.cause, found.where)), None
    )
    settings = dict(pick.settings) if pick.predicted else {}
    measured = gains(job, folder, settings)
    offered = (w for w in found.what_ifs if w.kind == "fetch_in_threads" and job == "HTTP store")
    threads = next(offered, None)
    return {
        "job": job,
        "named": found.findings[0],
        "right": found.cause == kind and at_the_line,
        "worst share error": max(errors, key=abs, default=None),
        "remedy predicted": remedy and remedy.gain,
        "remedy measured": measured[0],
        "settings predicted": pick.gain_over_start if settings else None,
        "settings measured": measured[1] if settings else None,
        "threads predicted": threads and threads.gain,
        "threads measured": threads and gains(job, folder, {}, threads.code)[0],
    }


def within(rows, name):
    pairs = [(row[f"{name} predicted"], row[f"{name} measured"]) for row in rows]
    errors = [abs((said or 1.0) / got - 1) for said, got in pairs if got]
    return {
        "of": len(errors),
        "within 20%": sum(e <= 0.2 for e in errors),
        "worst": max(errors, default=None),
    }


def main(names):
    import datasets  # once, and not in each fork
    import torch._dynamo  # noqa: F401
    import torchvision  # noqa: F401

    datasets.logging.set_verbosity_error()
    results.compile_package()
    multiprocessing.set_start_method("fork")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for job in names or JOBS:
            rows.append(judged(job, Path(folder)))
            print(rows[-1], file=sys.stderr)
    errors = [abs(row["worst share error"] or 0.0) for row in rows]
    summary = {
        "jobs": len(rows),
        "first cause right": sum(row["right"] for row in rows),
        "worst share error": max(errors),
        "remedies": within(rows, "remedy"),
        "settings": within(rows, "settings"),
        "threads": within(rows, "threads"),
    }
    print(
        tabulate([row | {"named": ""} for row in rows], "keys", floatfmt=".2f"), summary, sep="\n"
    )
    if not names:
        results.save("diagnoses", {"step": "sleeps 10 ms", "summary": summary, "jobs": rows})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=JOBS, help="this stores nothing")
    main(parser.parse_args().only)
