import inspect
import io
import itertools
import os
import pickle
import random
import shutil
import sys
import threading

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, PngImagePlugin
from scipy.stats import ks_2samp
from torchvision import datasets

from ddp_bench.base.records.case import Case, Variant
from ddp_bench.trials.datasets import resized_sample
from ddp_bench.trials.datasets.bad_images import bad_images
from ddp_bench.trials.datasets.image_file import BadImage, read_rgb
from ddp_bench.trials.datasets.image_index import ensure_index
from ddp_bench.trials.datasets.image_tensor import read_tensor
from ddp_bench.trials.datasets.pipelines import pillow, tensor, uint8
from ddp_bench.trials.datasets.sources import build_loader, open_source
from ddp_bench.trials.steps.uint8_batches import normalized

LEVEL = 1 / 255 / 0.224  # one step of uint8, after normalizing


def seed(number):
    torch.manual_seed(number)
    random.seed(number)


def photo(number, size=(400, 300)):
    coarse = np.random.default_rng(number).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


@pytest.fixture
def folder(tmp_path):
    for number in range(6):
        (tmp_path / f"class{number % 3}").mkdir(exist_ok=True)
        photo(number).save(tmp_path / f"class{number % 3}/{number}.jpg", quality=95)
    return tmp_path


def loader_of(folder, pipeline, threads=0):
    if pipeline == "spdl" and sys.version_info < (3, 11):
        pytest.skip("SPDL needs Python 3.11")
    case = Case(dataset=str(folder), world_size=1, batch_size=4, variant=Variant(pipeline=pipeline))
    loader = build_loader(open_source(case.dataset, pipeline), case, 0, 1)
    loader.num_workers, loader.prefetch_factor = threads, 2 if threads else None
    return loader


@pytest.fixture
def fixed_crop(monkeypatch):
    """The same part of the picture, whatever its size, and always flipped."""

    def box(height, width):
        return 0, 0, height * 3 // 4, width

    get_params = staticmethod(lambda image, scale, ratio: box(image.height, image.width))
    monkeypatch.setattr(torchvision.transforms.RandomResizedCrop, "get_params", get_params)
    monkeypatch.setattr(tensor, "random_box", box)
    monkeypatch.setattr(torch, "rand", lambda size: torch.zeros(size))
    monkeypatch.setattr(random, "random", lambda: 0.0)


@pytest.mark.parametrize(
    ("pipeline", "threads", "worst", "mean"),
    [("uint8", 0, 0.01, 0.01), ("tensor", 0, 2, 0.3), ("spdl", 2, 2, 0.3), ("resized", 0, 30, 2.5)],
)
def test_batches_agree_with_pillows(folder, fixed_crop, pipeline, threads, worst, mean):
    to_device = uint8.to_device if pipeline == "uint8" else tensor.to_device
    pairs = zip(loader_of(folder, "pillow"), loader_of(folder, pipeline, threads), strict=True)
    for (wanted, wanted_labels), (images, labels) in pairs:
        assert images.dtype == torch.uint8
        assert torch.equal(labels, wanted_labels)
        levels = (to_device(images, "cpu") - wanted).abs() / LEVEL
        assert levels.max() <= worst + 0.01
        assert levels.mean() <= mean


@pytest.mark.parametrize("module", [pillow, uint8, tensor])
def test_a_copied_module_does_what_is_measured(folder, module):
    photo(9).save(folder / "class0/not-a-jpeg.png")
    ours = pickle.loads(pickle.dumps(open_source(str(folder), module.__name__.split(".")[-1])))
    theirs = datasets.ImageFolder(folder, module.transform, loader=module.load)
    assert "ddp_bench" not in inspect.getsource(module)
    for index, path in enumerate(ours.files()):
        seed(index)
        image = ours[index][0]
        seed(index)
        assert torch.equal(image, theirs[[file for file, _ in theirs.samples].index(path)][0])


@pytest.mark.parametrize("size", [(375, 500), (300, 40), (20, 900), (1, 1)])
def test_tensor_draws_crops_as_torchvision_does(size):
    seed(0)
    image, get_params = torch.empty(3, *size), torchvision.transforms.RandomResizedCrop.get_params
    theirs = np.array([get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(600)])
    ours = np.array([tensor.random_box(*size) for _ in range(600)])
    assert min(ks_2samp(ours[:, part], theirs[:, part]).pvalue for part in range(4)) > 0.001


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("decoder", [tensor.decode_jpeg, torchvision.io.decode_jpeg])
def test_untidy_images_give_pillows_pixels(tmp_path, monkeypatch, decoder):
    monkeypatch.setattr(tensor, "decode_jpeg", decoder)
    image, rotated = photo(0, (40, 30)), Image.Exif()
    rotated[0x0112] = 6
    image.save(tmp_path / "rotated.jpg", exif=rotated)
    image.save(tmp_path / "progressive.jpg", progressive=True)
    image.save(tmp_path / "png.JPEG", "PNG")
    image.save(tmp_path / "moving.gif", save_all=True, append_images=[photo(1, (40, 30))])
    image.resize((1, 1)).save(tmp_path / "dot.bmp")
    for mode, name in [("L", "grey.jpg"), ("CMYK", "cmyk.jpg"), ("RGBA", "alpha.png")]:
        image.convert(mode).save(tmp_path / name)
    Image.fromarray(np.full((30, 40), 128 * 257, np.uint16)).save(tmp_path / "deep.png")
    for path in map(str, tmp_path.iterdir()):
        pixels = read_tensor(path).permute(1, 2, 0).numpy().astype(int)
        assert np.abs(pixels - np.asarray(read_rgb(path))).max() <= 1, path


def jpeg(image):
    image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def segment(marker, content):
    return marker + (len(content) + 2).to_bytes(2, "big") + content


@pytest.mark.parametrize("before", ["nothing", "exif", "thumbnail", "xmp", "comment", "fill"])
def test_no_exif_segment_rotates_a_photo(tmp_path, before):
    exif, plain = Image.Exif(), jpeg(photo(0, (40, 30)))
    exif[0x0112] = 6
    rotation = segment(b"\xff\xe1", exif.tobytes())
    first = {
        "nothing": b"",
        "exif": rotation,
        "thumbnail": segment(b"\xff\xe1", exif.tobytes() + jpeg(photo(1, (8, 8)))),
        "xmp": segment(b"\xff\xe1", b"http://ns.adobe.com/xap/1.0/\0<x/>"),
        "comment": segment(b"\xff\xfe", b"Exif\0\0 \xff\xda"),
        "fill": b"\xff\xff",
    }[before]
    (path := tmp_path / "photo.jpg").write_bytes(plain[:2] + first + rotation + plain[2:])
    for load in tensor.load, read_tensor:
        assert torch.equal(load(str(path)), tensor.decode(plain))


@pytest.mark.parametrize("large", ["profile", "text", "xmp"])
def test_a_png_with_large_metadata_is_not_corrupt(tmp_path, large):
    image, path, text = photo(0, (40, 30)), tmp_path / "a.png", PngImagePlugin.PngInfo()
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    if large != "profile":
        (text.add_text if large == "text" else text.add_itxt)("note", "a" * 2 * limit, zip=True)
    image.save(path, pnginfo=text, icc_profile=bytes(2 * limit if large == "profile" else 8))
    assert read_rgb(str(path)).tobytes() == image.tobytes()
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(BadImage, match="truncated"):
        read_rgb(str(path))


@pytest.mark.parametrize("pipeline", ["uint8", "tensor", "resized", "spdl"])
def test_bad_images_are_replaced_and_named(folder, pipeline):
    file = io.BytesIO()
    photo(0).save(file, "JPEG")
    good = file.getvalue()
    size_at = good.index(b"\xff\xc0") + 5
    huge = good[:size_at] + (10000).to_bytes(2, "big") * 2 + good[size_at + 4 :]
    files = {"cut": good[:2000], "empty": b"", "text": b"404", "huge": huge, "stub": good[:2]}
    for name, content in files.items():
        (folder / f"class1/{name}.jpg").write_bytes(content)
    loader = loader_of(folder, pipeline, threads=2 * (pipeline == "spdl"))
    assert sum(len(labels) for _, labels in loader) == 11
    assert {os.path.basename(path): why for path, why in bad_images(folder)} == {
        "cut.jpg": "truncated",
        "empty.jpg": "empty",
        "huge.jpg": "too large: over 89 megapixels",
        "stub.jpg": "not an image",
        "text.jpg": "not an image",
    }


def test_only_a_sample_is_resized_and_again_when_its_files_change(folder, monkeypatch):
    monkeypatch.setattr(resized_sample, "_MOST_IMAGES", 4)
    before = sorted(folder.rglob("*"))
    dataset, sample = open_source(str(folder), "resized"), resized_sample.ensure_resized(folder)
    copies = list(dataset.files())
    assert (len(dataset), len(copies), sorted(folder.rglob("*"))) == (6, 4, before)
    assert {read_rgb(path).size for path in copies} == {(341, 256)}
    assert sample.dataset_bytes == sum(map(os.path.getsize, copies)) * 6 // 4

    written = os.stat(copies[0]).st_mtime_ns
    assert resized_sample.ensure_resized(folder) == sample
    assert os.stat(copies[0]).st_mtime_ns == written
    for path in folder.rglob("*.jpg"):
        photo(0, (100, 80)).save(path)
    ensure_index(folder)
    assert {read_rgb(p).size for p in open_source(str(folder), "resized").files()} == {(100, 80)}


def test_spdl_raises_what_the_dataset_does_and_leaves_no_thread(folder):
    threads, loader = set(threading.enumerate()), loader_of(folder, "spdl", threads=2)
    batches = iter(loader)
    list(itertools.islice(batches, 1))
    batches.close()
    assert set(threading.enumerate()) <= threads
    shutil.rmtree(folder)
    with pytest.raises(ValueError, match="has gone"):
        list(loader)


def test_a_step_gets_uint8_images_as_normalized_floats():
    mask, image = torch.ones(2, 4, 4, dtype=torch.uint8), torch.full((2, 3, 4, 4), 255).byte()
    batch = normalized([{"image": image, "mask": mask}, "name"], torch.device("cpu"))
    assert batch[0]["image"].numpy() == pytest.approx((1 - 0.449) / 0.226)
    assert (batch[0]["mask"] is mask, batch[1]) == (True, "name")
