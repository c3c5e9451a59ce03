"""`--pipeline` and measured what-ifs, on real ranks."""

import sys

import numpy as np
import pytest
from PIL import Image

import ddp_bench
from ddp_bench.results.reports.text import render_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked_ranks")]

JOB = """
import torch
from PIL import Image
from torchvision import datasets, transforms

from ddp_bench.base.process.cpu_load import spend_cpu


class Photos(datasets.ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        spend_cpu(0.05 * image.is_floating_point())  # a gain that no busy machine can hide
        return image, label


def data():
    steps = [transforms.CenterCrop(16), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
    return Photos({root!r}, transforms.Compose(steps), loader=Image.open)


def step(device):
    def train(batch):
        assert batch[0].dtype == torch.float32

    return train
"""


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr("ddp_bench.commands.api.sweep._CASE_S_RANGE", (0.0, 0.0))
    for name in ("_LEAST_BUDGETED_WINDOW_S", "_LEAST_WINDOW_S", "_LONGEST_WINDOW_S"):
        monkeypatch.setattr(f"ddp_bench.trials.engine.grid_search.{name}", 0.2)
    monkeypatch.setattr("ddp_bench.trials.engine.what_ifs._WINDOW_S", 0.2)
    # The rule's workers may win, and are then limited by their start, for which nothing is tried.
    monkeypatch.setattr("ddp_bench.trials.engine.grid_search.rule_workers", lambda cores, ranks: 0)


@pytest.fixture
def photos(tmp_path):
    (root := tmp_path / "photos" / "class").mkdir(parents=True)
    for number in range(16):
        pixels = np.random.default_rng(number).integers(0, 256, (48, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(root / f"{number}.jpg")
    return root.parent


def test_each_pipeline_is_ranked_and_the_first_is_recommended(photos, tmp_path):
    names = ["pillow", "resized", *["spdl"] * (sys.version_info >= (3, 11))]  # which SPDL needs
    run = ddp_bench.sweep(
        dataset=photos,
        pipeline=names,
        gpus=1,
        batch_size=4,
        num_workers=1,
        step_time=0.002,
        out=tmp_path / "out",
    )
    assert {trial.status for trial in run.trials} == {"ok"}
    assert [result.pipeline for result in run.pipelines] == names
    for result in run.pipelines:
        assert 1e-5 < result.cpu_seconds_per_image < 0.1
        assert result.predicted_cores_per_gpu == pytest.approx(
            1 + result.cpu_seconds_per_image * 4 / 0.002
        )
        assert bool(result.predicted_disk_bytes) == (result.pipeline == "resized")
    (recommended,), (diagnosis,) = run.recommendations, run.diagnoses
    assert recommended.samples_per_s == run.pipelines[0].samples_per_s
    assert not any("transform" in stage.name for stage in diagnosis.breakdown.stages)
    assert run.strategies == ()
    text = " ".join(render_run(run).split())
    assert "resized changes the pixels" in text
    assert "does not convert uint8" in text
    assert ("PipelineBuilder" in text) == ("spdl" in names)


def test_a_users_pipeline_gets_a_measured_what_if_that_is_no_trial(photos, tmp_path):
    (job := tmp_path / "job.py").write_text(JOB.format(root=str(photos)))
    run = ddp_bench.sweep(
        dataset=f"{job}:data",
        step=f"{job}:step",
        gpus=1,
        batch_size=4,
        num_workers=0,
        out=tmp_path / "out",
    )
    assert [(t.settings.num_workers, t.bottleneck) for t in run.trials] == [(0, "cpu")]
    (uint8,) = (what_if for what_if in run.diagnoses[0].what_ifs if "uint8" in what_if.change)
    assert uint8.measured
    assert uint8.gain > 1
    assert "PILToTensor" in uint8.code
    assert {trial.variant.pipeline for trial in run.trials} == {None}
    assert run.recommendations[0].samples_per_s in [trial.samples_per_s for trial in run.trials]


def with_a_worker(trials):
    return next(trial for trial in trials if trial.settings.num_workers)


DECODING_JOB = """
import io

from PIL import Image
from torch.utils.data import Dataset

Image.linear_gradient("L").resize((3000, 3000)).save(ENCODED := io.BytesIO(), "PNG")


class Decoding(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return Image.open(io.BytesIO(ENCODED.getvalue())).getpixel((index, index))


def data():
    return Decoding()
"""


def test_the_decoded_cache_is_measured_and_really_gains(tmp_path, monkeypatch):
    """A hit costs about a tenth of a decode here. A cache that did nothing would show no gain."""
    (job := tmp_path / "job.py").write_text(DECODING_JOB)
    flags = {"gpus": 1, "batch_size": 2, "num_workers": 1, "step_time": 0.001, "out": tmp_path}
    monkeypatch.setattr("ddp_bench.trials.engine.grid_search.choose", with_a_worker)
    run = ddp_bench.sweep(dataset=f"{job}:data", **flags)
    (cache,) = (each for each in run.diagnoses[0].what_ifs if each.kind == "decoded_cache")
    assert cache.measured and cache.gain > 1.5
