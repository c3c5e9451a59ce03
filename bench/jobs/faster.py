"""Measures what reused memory and the decoded cache give an unmodified script, in 15 minutes.

Copies of one script stay alive, and take turns of one epoch. The stock loader is run at two worker
counts, and the better one is the reference. There is no step. A digest of an epoch with fixed seeds
must be the same in every copy. Random clips take several epochs to fill the cache, so the rate
"once filled" is that of the last three.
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
from ddp_bench.results.store.runs import load_run, runs_in
from ddp_bench.trials.datasets.imagenet_style import ensure_images

SCRIPT = Path(__file__).with_name("faster_job.py")
WORKERS, TUNE = os.cpu_count(), ("--tune",)
CACHE, HALF = (*TUNE, "--decoded-cache", "1GB"), (*TUNE, "--decoded-cache", "315MB")

# By kind: each version's script, its workers, and the flags of `run` if it is under that.
STOCK = {f"stock, {count} workers": (None, count, None) for count in (WORKERS, WORKERS + 1)}
TUNED, CACHED = {"--tune": (None, WORKERS, TUNE)}, {"cache": (None, WORKERS, CACHE)}
ONE_STOCK = dict(list(STOCK.items())[:1])
USUAL = STOCK | TUNED | CACHED
KINDS = {
    "ImageFolder": USUAL
    | {"cache for half": (None, WORKERS, HALF)}
    | {"tensor": ("tensor", WORKERS, None)},
    "ImageFolder v2": USUAL,
    "ImageFolder v2, workers restart": USUAL,
    "ImageFolder, no workers": {
        "stock, 0 workers": (None, 0, None),
        "--tune": (None, 0, TUNE),
        "cache": (None, 0, CACHE),
    },
    **dict.fromkeys(("H.264 clips", "FLAC by soundfile", "FLAC by TorchCodec"), USUAL),
    **dict.fromkeys(("timm", "datasets", "WebDataset", "OpenCV"), ONE_STOCK | TUNED | CACHED),
    **dict.fromkeys(("large tensors", "stream of large tensors"), ONE_STOCK | TUNED),
    "small batches": ONE_STOCK | TUNED,
}
EPOCHS = {"H.264 clips": 8, "small batches": 12}


def write_media(folder):
    """24 videos of 4 s at 320x240, and 1,500 recordings of 12 s at 16 kHz, as LibriSpeech has."""
    import numpy as np
    import soundfile

    for number in range(24):
        source = f"testsrc2=320x240:d=4,hue=h={15 * number},noise=alls=12:allf=t"
        command = ["ffmpeg", "-v", "error", "-f", "lavfi", "-i", source, "-pix_fmt", "yuv420p"]
        subprocess.run([*command, "-g", "50", folder / f"{number}.mp4"], check=True)
    draw, time_s = np.random.default_rng(0), np.arange(12 * 16_000) / 16_000
    for number in range(1500):
        voice = np.sin(2 * np.pi * (100 + number / 10) * time_s) * np.sin(5 * time_s) ** 2
        samples = 0.3 * voice + 0.003 * draw.standard_normal(len(time_s))
        soundfile.write(folder / f"{number}.flac", samples, 16_000, "PCM_16")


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
            name: stack.enter_context(started(script or kind, workers, flags, folder, outs[name]))
            for name, (script, workers, flags) in versions.items()
        }
        for epoch in range(EPOCHS.get(kind, 4)):
            for name in list(jobs)[:: -1 if epoch % 2 else 1]:
                jobs[name].send(True)
                rates[name].append(jobs[name].recv())
        digests = set()
        for name in [name for name, (script, _, _) in versions.items() if not script]:
            jobs[name].send("digest")
            digests.add(jobs[name].recv())
    if len(digests) > 1:
        sys.exit(f"The versions of {kind} give different batches.")
    later = {name: harmonic_mean(own[-3:]) for name, own in rates.items()}
    best = max((name for name in later if name.startswith("stock")), key=later.get)
    for name, own in rates.items():
        cache = load_run(runs_in(outs[name])[0]).decoded_cache if versions[name][2] else None
        yield {
            "kind": kind,
            "version": name,
            "samples/s": later[name],
            "equal digests": None if digests == {None} else True,
            "once filled": later[name] / later[best],
            "first epoch": own[0] / rates[best][0],
            "entries cached": cache and cache.images,
            "epochs": own,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=KINDS, help="this stores nothing")
    kinds = parser.parse_args().only
    results.compile_package()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        write_media(Path(name))
        write_datasets(Path(name))
        for kind in kinds or KINDS:
            rows += (found := list(compared(kind, Path(name))))
            shown = [row | {"epochs": [round(rate) for rate in row["epochs"]]} for row in found]
            print(tabulate(shown, "keys", floatfmt=".2f"), flush=True)
            if not kinds:
                results.save("faster", {"step": "none", "versions measured": rows})


if __name__ == "__main__":
    main()
