import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from PIL import Image, JpegImagePlugin

from ddp_bench.trials.datasets.imagenet_style import ensure_images

pytestmark = pytest.mark.slow
GENERATE = (
    "from ddp_bench.trials.datasets.imagenet_style import ensure_images; print(ensure_images(%s))"
)


def generate(cache, listener="", before=""):
    return subprocess.Popen(
        [sys.executable, "-c", before + GENERATE % listener],
        env={**os.environ, "XDG_CACHE_HOME": str(cache), "TMPDIR": str(cache)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Filled by a process that is killed part of the way, and then by two at once."""
    cache = tmp_path_factory.mktemp("cache")
    killed = generate(
        cache, "lambda p: '128/' in p.doing and os.kill(os.getpid(), 9)", "import os;"
    )
    killed.communicate()
    assert (killed.returncode, len(list(cache.rglob("*.JPEG")))) == (-9, 128)
    pair = [generate(cache), generate(cache)]
    assert pair[0].communicate() == pair[1].communicate()
    assert [each.returncode for each in pair] == [0, 0]
    return cache


def test_the_files_are_like_imagenets(cache):
    files = list(cache.rglob("*.JPEG"))
    kb = np.array([file.stat().st_size for file in files]) / 1000
    sizes, subsampling = Counter(), Counter()
    for file in files:
        with Image.open(file) as image:
            image.load()
            sizes[image.size] += 1 / 1024
            subsampling[JpegImagePlugin.get_sampling(image)] += 1 / 1024
    assert len(files) == 1024
    assert kb.mean() == pytest.approx(110, rel=0.05)
    assert np.percentile(kb, [10, 25, 50, 75, 90, 99]) == pytest.approx(
        [25, 57, 107, 146, 188, 374], rel=0.05
    )
    assert sum(w * h * share for (w, h), share in sizes.items()) == pytest.approx(202e3, rel=0.05)
    commonest = [sizes[500, 375], sizes[500, 333], sizes[375, 500]]
    assert commonest == pytest.approx([0.21, 0.10, 0.06], abs=0.02)
    full, half, grey = subsampling[0], subsampling[2], subsampling[-1]
    assert [full, half, grey] == pytest.approx([0.76, 0.20, 0.023], abs=0.005)


def test_only_damaged_files_are_written_again_and_identically(cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    told = []
    gone, cut, kept = sorted(ensure_images(told.append).rglob("*.JPEG"))[:3]
    assert told == []
    before = gone.read_bytes(), cut.read_bytes(), kept.stat().st_mtime_ns
    gone.unlink()
    os.truncate(cut, 1000)
    ensure_images(told.append)
    assert (gone.read_bytes(), cut.read_bytes(), kept.stat().st_mtime_ns) == before
    assert told[0].doing.endswith("0/2")


def test_a_failed_write_is_explained_and_leaves_no_images(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000));"
    _, errors = generate(tmp_path, before=limit).communicate()
    assert "UserError: Cannot write the imagenet-style images" in errors
    assert list(tmp_path.rglob("*.JPEG*")) == []
