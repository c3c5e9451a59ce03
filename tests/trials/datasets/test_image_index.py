import os
import pickle
import subprocess
import sys
import tempfile

import pytest

from ddp_bench.base.errors import UserError
from ddp_bench.trials.datasets.bad_images import bad_images
from ddp_bench.trials.datasets.image_index import ImageIndex, ensure_index


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def listed(root):
    ensure_index(root)
    index = ImageIndex(root)
    return [
        (os.path.relpath(index.path_of(i), root), index.classes[index.label_of(i)])
        for i in range(len(index))
    ]


LAYOUTS = {
    "classes": ({"a/1.jpg": "a", "a/2.JPG": "a", "b/1.Png": "b", "b/2.JPEG": "b"}, []),
    "splits": ({"train/a/1.jpg": "a", "train/b/1.jpg": "b"}, ["val/a/2.jpg", "test/3.jpg"]),
    "dated splits": ({"Train2017/1.jpg": "."}, ["val2017/2.jpg", "annotations/all.json"]),
    "a class named train": ({"bus/1.jpg": "bus", "train/1.jpg": "train"}, []),
    "flat": ({"1.jpg": ".", "2.webp": "."}, []),
    "loose and nested": ({"0.jpg": ".", "a/1.jpg": "a", "a/x/y/2.jpg": "a"}, []),
    "names": ({"a b/new\nline.jpg": "a b", "a b/\udcff.jpg": "a b", "猫/кот.jpg": "猫"}, []),
    "clutter": (
        {"a/1.jpg": "a"},
        [".DS_Store", "a/._1.jpg", "a/.ipynb_checkpoints/1.jpg", "b/README", "__MACOSX/a/1.jpg"],
    ),
    "a folder named as an image": ({"a.jpg/1.jpg": "a.jpg"}, []),
}


@pytest.mark.parametrize(("images", "ignored"), LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(root, images, ignored):
    touch(root, *images, *ignored)
    assert listed(root) == list(images.items())


def test_links_are_followed_and_loops_and_pipes_are_not(root):
    touch(root, "real/1.jpg", "../elsewhere/2.jpg", "../neighbour/3.jpg")
    (root / "alias").symlink_to("real")
    (root / "linked").symlink_to("../elsewhere")
    (root / "real/4.jpg").symlink_to("../../elsewhere/2.jpg")
    (root / "real/root").symlink_to("..")
    (root / "real/above").symlink_to("../..")
    (root / "real/itself").symlink_to("itself")
    os.mkfifo(root / "real/pipe.jpg")
    assert [path for path, _ in listed(root)] == ["linked/2.jpg", "real/1.jpg", "real/4.jpg"]


def test_bad_roots_are_refused(root):
    touch(root, "a/README")
    (root / "loop").symlink_to("loop")
    causes = {"nope": "no folder", "a/README": "not a folder", "a": "no images", "loop": "Cannot"}
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            ensure_index(root / name)


def test_a_forbidden_folder_is_named_and_the_rest_listed(root):
    touch(root, "a/1.jpg", "b/1.jpg")
    (root / "b").chmod(0)
    unprivileged = ["setpriv", "--bounding-set=-all"] if os.getuid() == 0 else []
    script = (
        "import sys; from ddp_bench.trials.datasets.image_index import *; ensure_index(sys.argv[1])"
    )
    subprocess.run([*unprivileged, sys.executable, "-c", script, root], check=True)
    (root / "b").chmod(0o700)
    assert len(ImageIndex(root)) == 1
    assert bad_images(root) == [
        (str(root / "b"), "a folder that cannot be listed: Permission denied")
    ]


def test_only_ensure_index_lists_again(root):
    touch(root, "1.jpg")
    first = ImageIndex(root)
    touch(root, "0.jpg")
    assert len(ImageIndex(root)) == 1
    ensure_index(root)
    assert len(ImageIndex(root)) == 2
    assert first.path_of(0) == str(root / "1.jpg")


def test_a_worker_is_sent_no_copy(root):
    touch(root, *(f"{i:04}.jpg" for i in range(500)))
    sent = pickle.dumps(ImageIndex(root))
    assert len(sent) < 500
    assert pickle.loads(sent).path_of(499) == str(root / "0499.jpg")


def test_an_unwritable_cache_falls_back_to_the_temp_folder(root, tmp_path):
    touch(root, "1.jpg", "../cache")
    spare = tmp_path / f"ddp_bench-{os.getuid()}"
    index = ensure_index(root)
    assert index.is_relative_to(spare)
    assert ImageIndex(root).file == index
    spare.rename(tmp_path / "moved")
    spare.touch()
    with pytest.raises(UserError, match="XDG_CACHE_HOME"):
        ensure_index(root)


def test_old_indexes_are_removed(root):
    touch(root, "a/1.jpg", "b/1.jpg")
    old, recent = ensure_index(root / "a"), ensure_index(root / "b")
    os.utime(old, (0, 0))
    ensure_index(root)
    assert (old.exists(), recent.exists()) == (False, True)


def test_the_parent_needs_no_torch():
    modules = ", ".join(
        f"ddp_bench.trials.datasets.{name}"
        for name in ("image_index", "resized_sample", "imagenet_style")
    )
    script = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
