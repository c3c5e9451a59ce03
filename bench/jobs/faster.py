"""What do reused memory and the decoded cache give an unmodified script, on `imagenet-style`?

    python -m bench.jobs.faster [KIND ...]    # about 15 minutes; named kinds are not stored

Copies of one script stay alive, and take turns of one epoch. The stock loader has persistent
workers, and is run at several counts: the best one is the reference. There is no step.
The targets for `ImageFolder` are close to what noise gives, so it is launched several times.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Listener
from pathlib import Path
from statistics import fmean, harmonic_mean, stdev

from tabulate import tabulate

from bench.common import results
from ddp_bench.results.store.runs import load_run, runs_in
from ddp_bench.trials.datasets.imagenet_style import ensure_images

SCRIPT = Path(__file__).with_name("faster_job.py")
WORKERS, TUNE = os.cpu_count(), ("--tune",)
CACHE, HALF = (*TUNE, "--decoded-cache", "1GB"), (*TUNE, "--decoded-cache", "315MB")

# By kind: each version's script, its workers, and the flags of `run` if it is under that.
STOCK = {f"stock, {count} workers": (None, count, None) for count in (WORKERS, WORKERS + 1)}
NO_WORKERS = {"stock, 0 workers": (None, 0, None)}
TUNED, CACHED = {"--tune": (None, WORKERS, TUNE)}, {"cache": (None, WORKERS, CACHE)}
ONE_STOCK = dict(list(STOCK.items())[:1])
KINDS = {
    "ImageFolder": STOCK
    | TUNED
    | CACHED
    | {"cache for half": (None, WORKERS, HALF)}
    | {name: (name, WORKERS, None) for name in ("tensor", "SPDL")},
    **dict.fromkeys(("timm", "datasets", "WebDataset", "OpenCV"), ONE_STOCK | TUNED | CACHED),
    "large tensors": NO_WORKERS | STOCK | TUNED,
    "small batches": ONE_STOCK | TUNED,
    **{f"ImageFolder, launch {number}": ONE_STOCK | TUNED | CACHED for number in range(2, 11)},
}
EPOCHS = {"large tensors": 6, "small batches": 12}


def write_datasets(folder):
    import datasets
    import webdataset

    datasets.disable_progress_bars()
    (folder / "images").symlink_to(ensure_images())
    files = sorted((folder / "images").glob("*/*"))
    images = [{"bytes": file.read_bytes(), "path": None} for file in files]
    table = datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())
    table.save_to_disk(str(folder / "table"))
    for shard in range(4):
        with webdataset.TarWriter(str(folder / f"shard-{shard}.tar")) as writer:
            for number, image in list(enumerate(images))[shard::4]:
                writer.write({"__key__": str(number), "jpg": image["bytes"], "cls": 0})


@contextlib.contextmanager
def started(kind, workers, flags, folder, out):
    run = [sys.executable, "-m", "ddp_bench", "run", "--out", out, *flags, "--"] if flags else []
    with tempfile.TemporaryDirectory() as own, Listener(f"{own}/socket") as listener:
        command = [*run, sys.executable, SCRIPT, kind, folder, str(workers), listener.address]
        with (
            Path(f"{out}.log").open("w") as log,
            subprocess.Popen(command, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"}),
            listener.accept() as turns,
        ):
            yield turns
            turns.send(False)


def compared(kind, folder):
    rates, versions = {name: [] for name in KINDS[kind]}, KINDS[kind]
    outs = {name: folder / f"{kind} {name}" for name in versions}
    with contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(
                started(script or kind.partition(",")[0], workers, flags, folder, outs[name])
            )
            for name, (script, workers, flags) in versions.items()
        }
        for epoch in range(EPOCHS.get(kind, 5)):
            for name in list(jobs)[:: -1 if epoch % 2 else 1]:
                jobs[name].send(True)
                rates[name].append(jobs[name].recv())
    later = {name: harmonic_mean(own[1:]) for name, own in rates.items()}
    best = max((name for name in later if name.startswith("stock")), key=later.get)
    for name, own in rates.items():
        cache = load_run(runs_in(outs[name])[0]).decoded_cache if versions[name][2] else None
        yield {
            "kind": kind,
            "version": name,
            "samples/s": later[name],
            "later epochs": later[name] / later[best],
            "first epoch": own[0] / rates[best][0],
            "images cached": cache and cache.images,
            "epochs": own,
        }


def over_launches(rows):
    """Of `ImageFolder`: each ratio's mean, and the standard error of that."""
    rows = [row for row in rows if row["kind"].startswith("ImageFolder")]
    for version in (*TUNED, *CACHED):
        for name in ("later epochs", "first epoch"):
            ratios = [row[name] for row in rows if row["version"] == version]
            error = stdev(ratios) / len(ratios) ** 0.5
            yield {"version": version, "of": name, "mean": fmean(ratios), "standard error": error}


def main(kinds):
    results.compile_package()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        write_datasets(Path(name))
        for kind in kinds or KINDS:
            rows += (found := list(compared(kind, Path(name))))
            shown = [row | {"epochs": [round(rate) for rate in row["epochs"]]} for row in found]
            print(tabulate(shown, "keys", floatfmt=".2f"), flush=True)
    if not kinds:
        print(tabulate(summary := list(over_launches(rows)), "keys", floatfmt=".3f"))
        results.save("faster", {"step": "none", "ImageFolder": summary, "versions measured": rows})


if __name__ == "__main__":
    main(sys.argv[1:])
