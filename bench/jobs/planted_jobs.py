"""Training jobs with one planted cause each. They know nothing of ddp_bench.

    python bench/jobs/planted_jobs.py JOB FOLDER

A line that ends in a comment is known by it. The job keeps its own account of those lines' time,
and prints their shares and its rate. With `mended`, a job is built with its remedy applied.
"""

import ctypes
import functools
import gc
import http.client
import http.server
import json
import multiprocessing.util
import os
import subprocess
import sys
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate
from torch.utils.data._utils import fetch

BATCH, STEP_S, LONG = 8, 0.01, 100_000
LINES = "python", "held", "released", "operator", "wait", "held wait", "hdf5", "rest"
SECONDS = multiprocessing.get_context("fork").Array("d", len(LINES))
NOISE = np.random.default_rng(0).integers(0, 16, 2**22, dtype=np.uint8)
MATRIX = np.ones((290, 290))
LIBC = ctypes.PyDLL(None)


@contextmanager
def timed(line):
    began, cpu_began = time.perf_counter(), time.thread_time()
    yield
    cpu_s = time.thread_time() - cpu_began
    with SECONDS.get_lock():
        SECONDS[LINES.index(line)] += time.perf_counter() - began if "wait" in line else cpu_s
        SECONDS[-1] -= cpu_s * (line != "rest")


def turns(line, milliseconds):
    """Goes on for that much CPU time, so that a machine whose speed drifts changes no gain."""
    until = time.thread_time() + milliseconds / 1000
    with timed(line):
        while time.thread_time() < until:
            yield milliseconds


def work(python=0.0, held=0.0, released=0.0, operator=0.0, wait=0.0, held_wait=0.0):
    """Each amount is in milliseconds, and takes about six calls."""
    total = 0
    for size in turns("python", python):
        total += sum(number * number for number in range(int(size * 3000)))  # python
    for size in turns("held", held):
        total += sum(range(int(size * 9000)))  # held
    for size in turns("released", released):
        zlib.compress(NOISE[: int(size * 4500)])  # released
    for _ in turns("operator", operator):
        MATRIX @ MATRIX  # operator
    if wait:
        with timed("wait"):
            time.sleep(wait / 1000)  # wait
    if held_wait:
        with timed("held wait"):
            LIBC.usleep(int(held_wait * 1000))  # held wait
    return total % 7


class Calls(Dataset):
    def __init__(self, function, length=LONG):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def mixed(planted, workers, folder, mended):
    amounts = {"python": 1.0, "held": 0.7, "released": 1.0, "wait": 1.0}
    amounts[planted] = 0 if mended else 20 if planted == "held_wait" else 5
    return DataLoader(Calls(lambda index: work(**amounts)), BATCH, num_workers=workers)


def photos(folder, side, count=64):
    from PIL import Image

    if not (root := folder / f"photos-{side}").exists():
        (root / "class").mkdir(parents=True)
        for number in range(count):
            pixels = np.resize(np.roll(NOISE, number) * 16, (side, side, 3))
            Image.fromarray(pixels).save(root / "class" / f"{number}.jpg", quality=90)
    return root


def image_folder(planted, folder, mended):
    from torchvision import datasets, transforms

    blurs = [transforms.GaussianBlur(25)] * (planted == "blur" and not mended)
    steps = [transforms.CenterCrop(128), transforms.RandomRotation(9), transforms.ColorJitter(0.4)]
    compose = transforms.Compose([*steps, *blurs, transforms.PILToTensor()])
    data = datasets.ImageFolder(photos(folder, 160 if planted == "blur" else 600), compose)
    if planted == "decoding" and mended:
        data.loader = {path: data.loader(path) for path, _ in data.samples}.get
    data.samples *= 1000
    return DataLoader(data, BATCH, shuffle=True, num_workers=2)


def hugging_face(folder, mended):
    import datasets

    def prepare(rows):
        return {"x": [work(python=0 if mended else 4, released=2) for _ in rows["text"]]}

    table = datasets.Dataset.from_dict({"text": ["a b c"] * LONG}).with_transform(prepare)
    return DataLoader(table, BATCH, shuffle=True, num_workers=2)


def hugging_face_stream(folder, mended):
    import datasets

    stream = datasets.Dataset.from_dict({"id": range(LONG)}).to_iterable_dataset(num_shards=4)
    stream = stream.map(lambda row: {"x": work(python=2, wait=0 if mended else 5)})
    return DataLoader(stream, BATCH, num_workers=1)


def web_dataset(shards, amounts, workers, folder):
    import webdataset

    paths = [folder / f"shard-{number}.tar" for number in range(shards)]
    for path in (path for path in paths if not path.exists()):
        with webdataset.TarWriter(str(path)) as shard:
            for key in range(1500):
                shard.write({"__key__": str(key), "cls": key})
    data = webdataset.WebDataset(list(map(str, paths)), shardshuffle=False, empty_check=False)
    data = data.decode().map(lambda sample: {"x": work(**amounts)})
    return webdataset.WebLoader(data, batch_size=BATCH, num_workers=workers)


class Volumes(Dataset):
    def __init__(self, path, in_memory, python):
        import h5py

        self.open, self.file, self.python = partial(h5py.File, path, rdcc_nbytes=0), None, python
        if in_memory:
            with self.open() as file:
                self.file = {"x": file["x"][:]}

    def __len__(self):
        return LONG

    def __getitem__(self, index):
        self.file = self.file or self.open()
        volumes = self.file["x"]
        with timed("hdf5"):
            volume = volumes[index % 4]  # hdf5
        return int(volume[0]) + work(python=self.python, held=1)


def hdf5(planted, folder, mended):
    import h5py

    if not (path := folder / "volumes.h5").exists():
        with h5py.File(path, "w") as file:
            file.create_dataset(
                "x", data=NOISE.reshape(4, -1), chunks=(1, 2**20), compression="gzip"
            )
    python = 20 * (not mended) if planted == "python" else 2
    return DataLoader(Volumes(path, planted == "hdf5" and mended, python), BATCH, num_workers=2)


def garbage(folder, mended):
    import torch._dynamo  # noqa: F401  # which the optimizer would import later

    gc.freeze()  # so that a collection costs the same whatever has been imported
    records = [{"id": number, "boxes": [[number]]} for number in range(150_000)]

    def read(index):
        if index % 24 == 0:
            gc.collect()
        return work(python=1) + len(records)

    if mended:
        gc.freeze()
    return DataLoader(Calls(read), BATCH, num_workers=1)


def collate(folder, mended):
    def pad(samples):
        return default_collate(samples) + work(held=0 if mended else 40)

    return DataLoader(Calls(lambda index: work(python=3)), BATCH, num_workers=2, collate_fn=pad)


class Neighbours:
    def __init__(self, seconds):
        self.seconds = seconds

    def __iter__(self):
        for first in range(0, LONG, BATCH):
            time.sleep(self.seconds)  # sampler
            yield list(range(first, first + BATCH))


def sampler(folder, mended):
    data = Calls(lambda index: work(wait=4))
    return DataLoader(data, batch_sampler=Neighbours(0 if mended else 0.03), num_workers=2)


def affinity(folder, mended):
    bind = (
        None if mended else lambda worker: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    )
    data = Calls(lambda index: work(python=3, released=3))
    return DataLoader(data, BATCH, num_workers=2, worker_init_fn=bind)


def slow_start(folder, mended):
    opened = [True] * mended

    def read(index):
        if not opened:
            opened.append(time.sleep(0.5))  # start
        return work(wait=1)

    return DataLoader(Calls(read, 30 * BATCH), BATCH, num_workers=2)


def slow_stop(folder, mended):
    def flush_at_exit(worker):
        multiprocessing.util.Finalize(None, time.sleep, [0 if mended else 0.5], exitpriority=0)

    data = Calls(lambda index: work(wait=1), 30 * BATCH)
    return DataLoader(data, BATCH, num_workers=2, worker_init_fn=flush_at_exit)


def stalls(folder, mended):
    def read(index):
        return work(python=0.5, wait=250 * (index % 100 == 50 and not mended))

    return DataLoader(Calls(read), BATCH, num_workers=2)


def handoff(folder, mended):
    volume = torch.zeros(2**21, dtype=torch.uint8 if mended else torch.float32)
    return DataLoader(Calls(lambda index: volume), BATCH, num_workers=2)


def wrapper(folder, mended):
    class Mixing(DataLoader):
        def __iter__(self):
            for batch in super().__iter__():
                time.sleep(0 if mended else 0.02)  # wrapper
                yield batch

    return Mixing(Calls(lambda index: work(wait=1)), BATCH, num_workers=2)


# By name: what builds the loader, the kind of cause, and its line's comment or its stage's name.
def pyav(folder, mended):
    """FFmpeg decodes in threads of its own, while the worker's thread waits for frames."""
    import av

    if not (path := folder / "clip.mp4").exists():
        source = ["-f", "lavfi", "-i", "testsrc2=640x480:d=0.5,noise=alls=30:allf=t"]
        subprocess.run(["ffmpeg", "-v", "error", *source, "-pix_fmt", "yuv420p", path], check=True)

    @functools.cache
    def video():
        (container := av.open(str(path))).streams.video[0].thread_type = "AUTO"
        return container

    def read(index):
        if not mended:
            video().seek(0)
            sum(1 for _ in video().decode(video=0))  # pyav
        return work(python=6)

    return DataLoader(Calls(read), 4, num_workers=2)


def child_process(folder, mended):
    if not (path := folder / "noise").exists():
        NOISE[: 2**17].tofile(path)

    def read(index):
        if not mended:
            subprocess.run(["gzip", "-c", path], stdout=subprocess.DEVNULL)  # child
        return work(python=3)

    return DataLoader(Calls(read), BATCH, num_workers=2)


def thread_pool(folder, mended):
    threads = functools.cache(lambda: ThreadPoolExecutor(3))

    def read(index):
        if not mended:
            list(threads().map(zlib.compress, [NOISE[:90_000]] * 3))  # pool
        return work(python=3)

    return DataLoader(Calls(read), BATCH, num_workers=2)


class Buffered(torch.utils.data.IterableDataset):
    """A stream whose saved state is its whole shuffle buffer."""

    def __iter__(self):
        self.buffer = [[number] * 20 for number in range(20_000)]
        for number in range(LONG):
            self.buffer[number % 20_000] = [work(python=1.5)] * 20
            yield number

    def state_dict(self):
        return {"buffer": getattr(self, "buffer", [])}

    def load_state_dict(self, state):
        self.buffer = state["buffer"]


def stateful(folder, mended):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(
        Buffered(), BATCH, num_workers=2, snapshot_every_n_steps=1000 if mended else 1
    )


class SlowStore(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0.03)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(bytes(1000))

    def log_message(self, *arguments):
        pass


def http_store(folder, mended):
    """`mended` may also be the code that the advice gives."""
    http.server.ThreadingHTTPServer.request_queue_size = 256
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowStore)
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()

    def read(index):
        if mended is not True:
            connection = http.client.HTTPConnection(*server.server_address)
            connection.request("GET", f"/{index}")
            connection.getresponse().read()  # http
        return work(python=0.5)

    methods = {}
    exec(mended if isinstance(mended, str) else "", methods)
    return DataLoader(type("Remote", (Calls,), methods)(read), BATCH, num_workers=2)


JOBS = {
    "PyAV": (pyav, "cpu", "pyav"),
    "child process": (child_process, "cpu", "child"),
    "thread pool": (thread_pool, "cpu", "pool"),
    "StatefulDataLoader": (stateful, "snapshot", None),
    "HTTP store": (http_store, "io", "http"),
    "Python": (partial(mixed, "python", 2), "cpu", "python"),
    "Python, no workers": (partial(mixed, "python", 0), "cpu", "python"),
    "C, GIL held": (partial(mixed, "held", 2), "cpu", "held"),
    "C, GIL released": (partial(mixed, "released", 2), "cpu", "released"),
    "NumPy operator": (partial(mixed, "operator", 1), "cpu", "operator"),
    "waiting": (partial(mixed, "wait", 2), "io", "wait"),
    "waiting, no workers": (partial(mixed, "wait", 0), "io", "wait"),
    "waiting, GIL held": (partial(mixed, "held_wait", 1), "io", "held wait"),
    "ImageFolder, transform": (partial(image_folder, "blur"), "cpu", "GaussianBlur"),
    "ImageFolder, decoding": (partial(image_folder, "decoding"), "decoding", "decoding"),
    "Hugging Face, transform": (hugging_face, "cpu", "python"),
    "Hugging Face stream, waiting": (hugging_face_stream, "io", "wait"),
    "WebDataset, C": (
        lambda folder, mended: web_dataset(4, {"released": 4 * (not mended), "held": 2}, 2, folder),
        "cpu",
        "released",
    ),
    "WebDataset, one shard": (
        lambda folder, mended: web_dataset(4 if mended else 1, {"wait": 6}, 4, folder),
        "idle_workers",
        None,
    ),
    "HDF5, compressed": (partial(hdf5, "hdf5"), "cpu", "hdf5"),
    "HDF5, Python": (partial(hdf5, "python"), "cpu", "python"),
    "garbage collection": (garbage, "gc", None),
    "collate function": (collate, "collate", "held"),
    "sampler": (sampler, "sampler", "sampler"),
    "one core": (affinity, "affinity", None),
    "slow start": (slow_start, "start", "start"),
    "slow stop": (slow_stop, "stop", None),
    "rare stalls": (stalls, "stalls", "wait"),
    "large batches": (handoff, "handoff", None),
    "wrapper": (wrapper, "wrapper", "wrapper"),
}


def train(loader, seconds, warm_up_s=0.0):
    """Batches a second, after the first start and `warm_up_s`, or the first short epoch."""
    warm_at = time.perf_counter() + warm_up_s
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer, began, batches = torch.optim.SGD([weight], lr=0.0), None, 0
    short = isinstance(getattr(loader, "dataset", None), Calls) and len(loader.dataset) < LONG
    while not began or time.perf_counter() < began + seconds:
        for number, _ in enumerate(loader):
            weight.sum().backward()
            optimizer.step()
            time.sleep(STEP_S)
            batches += bool(began)
            if not short and number % 4 == 3 and time.perf_counter() > warm_at:  # whole bursts
                began = began or time.perf_counter()
                if (taken_s := time.perf_counter() - began) > seconds:
                    return batches / taken_s
        began = began or time.perf_counter()
    return batches / (time.perf_counter() - began)


def count_the_rest(fetcher):
    stock = fetcher.fetch
    fetcher.fetch = timed("rest")(stock)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork")
    count_the_rest(fetch._MapDatasetFetcher)
    count_the_rest(fetch._IterableDatasetFetcher)
    rate = train(JOBS[sys.argv[1]][0](Path(sys.argv[2]), False), 10.0)
    shares = {line: seconds / sum(SECONDS) for line, seconds in zip(LINES, SECONDS, strict=True)}
    print(json.dumps({"rate": rate, "shares": shares}))
