"""The decoded cache, beside the decoders without it. The hooks are put in inside a fork."""

import io
import itertools
import os
import signal
import subprocess
import sys
import warnings
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageFile, PngImagePlugin
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from ddp_bench import adaptive
from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.job.tuner import decoded_cache
from ddp_bench.job.tuner.tuner import LiveTuner
from ddp_bench.loader.decoded import pillow, serving, store
from ddp_bench.loader.decoded.node import NodeCache
from ddp_bench.loader.decoded.store import Store, key_of
from ddp_bench.loader.hooks import recorder


def picture(seed=0, mode="RGB"):
    pixels = np.random.default_rng(seed).integers(0, 256, (24, 40, 3), dtype=np.uint8)
    return Image.fromarray(pixels).convert(mode)


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def text_after_the_pixels():
    (text := PngImagePlugin.PngInfo()).add(b"prIv", b"late", after_idat=True)
    return encoded(picture(), "PNG", pnginfo=text)


def rotated():
    (exif := Image.Exif())[0x112] = 6
    return encoded(picture(), "JPEG", exif=exif, icc_profile=b"profile")


JPEG = encoded(picture(), "JPEG")
CACHED = {
    "JPEG": JPEG,
    "progressive": encoded(picture(), "JPEG", progressive=True),
    "rotated": rotated(),
    "damaged in the middle": JPEG[:-300] + bytes(40) + JPEG[-260:],
    "late text": text_after_the_pixels(),
    "transparent palette": encoded(picture(mode="P"), "PNG", transparency=3),
    "16 bits": encoded(
        Image.fromarray(np.arange(960, dtype=np.uint16).reshape(24, 40) * 60), "PNG"
    ),
    **{f"{mode} JPEG": encoded(picture(mode=mode), "JPEG") for mode in ("L", "CMYK")},
    **{f"{mode} PNG": encoded(picture(mode=mode), "PNG") for mode in ("1", "LA", "RGBA")},
}
JUST_DECODED = {
    "truncated": JPEG[:-200],
    "frames": encoded(picture(), "PNG", save_all=True, append_images=[picture(1)]),
    "GIF": encoded(picture(), "GIF"),
    "no image": b"<html>",
}


@pytest.fixture
def cache(tmp_path):
    with closing(NodeCache(str(tmp_path), 2**22)) as made:
        yield made


def hooked(cache, read):
    """What `read` gives without the cache, and twice with it; and the hits."""

    def run():
        stock = read()
        serving.put_hooks_in(images := Store(os.open(cache.setup.args[0], os.O_RDWR)))
        return stock, read(), read(), images.hits

    return run_isolated(run, 60)


def seen(source, draft=False):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            image = Image.open(source)
            if draft:
                image.draft("L", (10, 6))
            pixels, private = image.tobytes(), getattr(image, "private_chunks", None)
            facts = type(image), image.mode, image.size, image.info, image.getpalette(), private
            result = pixels, image.convert("RGBA").tobytes(), dict(image.getexif()), *facts
            image.paste(0, (0, 0, 3, 3))  # it is the dataset's own to change
        except OSError as error:
            result = type(error)
    return result, [str(each.message) for each in warned]


@pytest.mark.parametrize("from_file", [True, False], ids=["file", "bytes"])
def test_pillow_gives_what_it_would_have(cache, tmp_path, from_file):
    def read():
        for data in (CACHED | JUST_DECODED).values():
            (path := tmp_path / "image.JPEG").write_bytes(data)
            yield seen(path if from_file else io.BytesIO(data))
        yield seen(io.BytesIO(JPEG), draft=True)

    stock, first, second, hits = hooked(cache, lambda: list(read()))
    assert first == stock and second == stock and hits == len(CACHED)


def test_a_truncated_file_that_is_allowed_is_just_decoded(cache, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    stock, _, second, hits = hooked(
        cache, lambda: [seen(io.BytesIO(data)) for data in (JPEG[:-200], JPEG)]
    )
    assert second == stock and hits == 1


@pytest.mark.parametrize("by_bytes", [True, False], ids=["as it is", "with a key that is too weak"])
def test_a_changed_file_gives_no_stale_pixels(cache, tmp_path, monkeypatch, by_bytes):
    if not by_bytes:  # to show that this test would notice
        monkeypatch.setattr(pillow, "key_of", lambda data, *rest: key_of(b"", *rest))

    def read():
        for seed in (1, 2):
            picture(seed).save(path := tmp_path / "image.jpg")
            os.utime(path, (0, 0))
            yield seen(path)

    stock, first, second, _ = hooked(cache, lambda: list(read()))
    assert (stock == first == second) == by_bytes


def test_opencv_gives_what_it_would_have(cache, tmp_path):
    def read():
        for data in (CACHED | JUST_DECODED).values():
            (path := tmp_path / "image").write_bytes(data)
            for flags in ((), (cv2.IMREAD_UNCHANGED,), (cv2.IMREAD_GRAYSCALE,)):
                in_memory = np.frombuffer(data, np.uint8)
                for image in (
                    cv2.imread(str(path), *flags),
                    cv2.imdecode(in_memory, *flags or [1]),
                ):
                    yield image is None or (image.shape, image.dtype, image.tobytes())
                    if image is not None:
                        image[:] = 0

    stock, first, second, hits = hooked(cache, lambda: list(read()))
    assert first == stock and second == stock and hits >= 6 * len(CACHED)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["torchvision.io", "torchcodec.decoders"])
def test_tensor_decoders_give_what_they_would_have(cache, library):
    module = pytest.importorskip(library)

    def read():
        for data in (CACHED | JUST_DECODED).values():
            for name, mode in itertools.product(("image", "jpeg"), ("UNCHANGED", "RGB", "GRAY")):
                try:
                    source = torch.frombuffer(bytearray(data), dtype=torch.uint8)
                    image = getattr(module, f"decode_{name}")(source, mode=mode)
                except (RuntimeError, ValueError) as error:
                    yield str(error)
                else:
                    yield image.dtype, image.shape, image.stride(), image.numpy().tobytes()
                    image.numpy()[:] = 0

    stock, first, second, hits = hooked(cache, lambda: list(read()))
    assert first == stock and second == stock and hits >= 3 * len(CACHED)


def test_a_scripts_own_imread_is_not_cached(cache, tmp_path, monkeypatch):
    (path := tmp_path / "image.jpg").write_bytes(JPEG)
    calls = itertools.count()

    def imread(path):
        return cv2.imdecode(np.fromfile(path, np.uint8), 1).sum() + next(calls)

    monkeypatch.setattr(cv2, "imread", imread)
    monkeypatch.setattr(serving, "_waiting", {"cv2": "opencv"})
    stock, first, second, hits = hooked(cache, lambda: cv2.imread(str(path)))
    assert (first - stock, second - stock, hits) == (1, 2, 1)


@pytest.mark.parametrize("decode", [lambda path: Image.open(path).load(), cv2.imread])
def test_a_miss_reads_its_file_once(cache, tmp_path, decode):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    def read():
        before = bytes_read()
        decode(str(path))
        return bytes_read() - before

    picture().resize((2000, 2000)).save(path := tmp_path / "image.jpg", quality=100)
    decode(str(path))
    stock, first, _, hits = hooked(cache, read)
    assert first < 1.2 * stock and not hits  # its pixels are too many for this cache


def test_small_entries_fill_the_memory_and_not_just_the_table(cache):
    entries = Store(os.open(cache.setup.args[0], os.O_RDWR))
    keys = [key_of(b"%d" % number) for number in range(6000)]
    held = [key for key in keys if entries.add(key, data=key * 48)]
    assert len(held) > 0.9 * 2**22 / (16 * 48) and cache.header().full
    assert all(entries.read(entries.find(key)) == key * 48 for key in held)


def test_a_full_cache_takes_no_more_and_evicts_nothing(cache):
    images = Store(os.open(cache.setup.args[0], os.O_RDWR))
    keys = [key_of(bytes([number])) for number in range(60)]
    for number, key in enumerate(keys):
        images.add(key, data=bytes([number]) * 100_000)
    held = [set(images.read(entry)) for entry in map(images.find, keys) if entry]
    assert held == [{number} for number in range(41)]
    assert cache.header().full and cache.header().used_bytes <= 2**22


@pytest.mark.parametrize("writes", range(3))
def test_a_writer_that_dies_leaves_no_bad_entry_and_no_lock(cache, writes):
    images, key = Store(os.open(cache.setup.args[0], os.O_RDWR)), key_of(b"image")
    if not (pid := os.fork()):
        left, write = iter(range(writes)), os.pwrite

        def last_write(*arguments):
            if next(left, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return write(*arguments)

        store.os.pwrite = last_write
        images.add(key, data=b"pixels")
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    assert images.find(key) is None
    images.add(key, data=b"pixels")
    assert images.read(images.find(key)) == b"pixels"


def test_two_ranks_hold_one_copy_and_another_job_its_own(cache, tmp_path):
    code = (
        "import os, sys; from ddp_bench.loader.decoded import node, store\n"
        "for job in sys.argv[1:]:\n"
        "    path = node.NodeCache(job, 2**22).setup.args[0]\n"
        "    store.Store(os.open(path, os.O_RDWR)).add(store.key_of(job.encode()), data=b'x')"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path, f"{tmp_path} other"], check=True)
    assert cache.header().images == 1


@pytest.mark.parametrize(
    ("workers", "asked_later", "epochs"), [(0, False, 3), (2, False, 3), (2, True, 100)]
)
def test_a_loader_gives_the_stock_batches_in_every_epoch(
    tmp_path, monkeypatch, forks, workers, asked_later, epochs
):
    monkeypatch.setattr(decoded_cache, "_CACHES", {})
    monkeypatch.setattr(recorder, "_LISTENERS", {})
    monkeypatch.setattr(LiveTuner, "_before_batch", lambda tuner: None)
    (tmp_path / "class").mkdir()
    for number, data in enumerate(CACHED.values()):
        (tmp_path / "class" / f"{number:02}.JPEG").write_bytes(data)
    compose = transforms.Compose([transforms.CenterCrop(16), transforms.ToTensor()])
    data = datasets.ImageFolder(tmp_path, compose)
    stock = torch.cat([images for images, _ in DataLoader(data, 4)])
    loader = DataLoader(data, 4, num_workers=workers, persistent_workers=asked_later)
    if asked_later:
        list(adaptive(loader))
    adaptive(loader, decoded_cache="8MB")
    held = []
    for _ in range(epochs):
        assert torch.equal(torch.cat([images for images, _ in loader]), stock)
        family = [me := psutil.Process(), *me.children(recursive=True)]
        held.append(sum(each.num_fds() for each in family))
    assert held[-1] <= held[1] + 4
    with closing(decoded_cache.node_cache(0)) as cache:
        assert (cache.header().images, cache.header().hits) == (len(data), (epochs - 1) * len(data))
    assert not hasattr(ImageFile.ImageFile.load, "__wrapped__")


def test_a_size_that_does_not_fit_is_refused_before_the_job_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(decoded_cache, "_CACHES", {})
    with pytest.raises(ValueError, match="does not fit"):
        adaptive(DataLoader([0]), decoded_cache="900TB")
    for flags, message in ((["--tune"], "does not fit"), ([], "add --tune")):
        run = [sys.executable, "-m", "ddp_bench", "run", *flags, "--decoded-cache", "900TB"]
        done = subprocess.run(
            [*run, "--", "touch", tmp_path / "ran"], capture_output=True, text=True
        )
        assert done.returncode == 2 and message in done.stderr and not (tmp_path / "ran").exists()
