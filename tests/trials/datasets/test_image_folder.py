import os
import resource
import shutil

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import DataLoader

from ddp_bench.base.errors import UserError
from ddp_bench.trials.datasets.bad_images import bad_images
from ddp_bench.trials.datasets.image_file import read_rgb
from ddp_bench.trials.datasets.image_folder import ImageFolder
from ddp_bench.trials.datasets.image_index import ensure_index

GREY = Image.new("L", (40, 30), 128)


def test_every_kind_of_image_loads_as_it_looks(tmp_path):
    GREY.save(tmp_path / "grey.jpg")
    GREY.convert("CMYK").save(tmp_path / "cmyk.jpg")
    GREY.convert("P").save(tmp_path / "palette.png", transparency=bytes(range(256)))
    GREY.convert("RGBA").save(tmp_path / "alpha.png")
    GREY.convert("RGB").save(tmp_path / "png.JPEG", "PNG")
    GREY.resize((1, 1)).save(tmp_path / "dot.bmp")
    for name in ("deep.png", "deep.tiff"):
        Image.fromarray(np.full((30, 40), 128 * 257, np.uint16)).save(tmp_path / name)
    dataset = ImageFolder(tmp_path)
    assert [(image.shape, label) for image, label in dataset] == [((3, 224, 224), 0)] * 8
    assert bad_images(tmp_path) == []
    for path in dataset.files():
        assert np.asarray(read_rgb(path)) == pytest.approx(128, abs=2), path


@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_replace_bad_images_and_the_parent_can_name_them(tmp_path, start, workers):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        Image.effect_noise((200, 200), 50).save(tmp_path / folder / "0.jpg")
    good = (tmp_path / "a/0.jpg").read_bytes()
    files = {"a/cut.jpg": good[:5000], "a/empty.jpg": b"", "b/gone.jpg": good, "b/text.jpg": b"404"}
    files |= {"b/huge.pgm": b"P5 10000 10000 255 ", "b/vast.pgm": b"P5 90000 90000 255 "}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    ensure_index(tmp_path)
    (tmp_path / "b/gone.jpg").unlink()
    dataset = ImageFolder(tmp_path)
    loader = DataLoader(dataset, batch_size=2, num_workers=workers, multiprocessing_context=start)
    assert sum(len(labels) for _, labels in loader) == 8
    assert (dataset.classes, dataset[0][1], dataset[3][1]) == (["a", "b"], 0, 1)
    assert {os.path.relpath(path, tmp_path): why for path, why in bad_images(tmp_path)} == {
        "a/cut.jpg": "truncated",
        "a/empty.jpg": "empty",
        "b/gone.jpg": "missing",
        "b/huge.pgm": "too large: over 89 megapixels",
        "b/text.jpg": "not an image",
        "b/vast.pgm": "too large: over 89 megapixels",
    }
    ensure_index(tmp_path)
    assert bad_images(tmp_path) == []


def test_one_good_image_is_enough_and_none_is_refused(tmp_path):
    for number in range(20):
        (tmp_path / f"{number:02}.jpg").touch()
    with pytest.raises(UserError, match=r"None of the 20 images .*00\.jpg.* empty"):
        ImageFolder(tmp_path)
    GREY.save(tmp_path / "11.jpg")
    assert len(list(ImageFolder(tmp_path))) == 20


def test_a_folder_that_goes_away_is_named(tmp_path):
    GREY.save(tmp_path / "1.jpg")
    dataset = ImageFolder(tmp_path)
    shutil.rmtree(tmp_path)
    with pytest.raises(UserError, match="has gone"):
        dataset[0]


def test_running_out_of_descriptors_is_not_blamed_on_the_image(tmp_path):
    GREY.save(tmp_path / "1.jpg")
    dataset = ImageFolder(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(OSError, match="Too many open files"):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            dataset[0]
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert bad_images(tmp_path) == []
