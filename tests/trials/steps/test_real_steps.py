import json
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.case import Case, StepSpec, Variant
from ddp_bench.trials.steps.build import build_step
from ddp_bench.trials.steps.device import Clock, Spans
from ddp_bench.trials.steps.hooks import timed_hook
from ddp_bench.trials.steps.images import images_and_labels
from tests.e2e.running import finish, start

pytestmark = pytest.mark.slow
IMAGES, LABELS = torch.rand(2, 3, 32, 32), torch.tensor([1, 5000])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = Path(__file__).with_name("steps_on_ranks.py")
    for child in [start(sys.executable, script, rank, folder, fork=True) for rank in "01"]:
        finish(child)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


def step_of(kind, name=None, **variant):
    spec, variant = StepSpec(kind=kind, name=name), Variant(**variant)
    case = Case(dataset="synthetic", world_size=1, batch_size=2, step=spec, variant=variant)
    return build_step(case, torch.device("cpu"))


def test_accumulation_over_k_steps_makes_one_kth_of_the_all_reduces(ranks):
    assert (ranks[0]["plain"]["all_reduces"], ranks[0]["accumulation"]["all_reduces"]) == (4, 1)


def test_accumulation_gives_the_gradients_of_the_large_batch(ranks):
    for rank in ranks:
        (accumulated,), large = rank["gradients"]
        assert accumulated == pytest.approx(large, abs=1e-6)


@pytest.mark.parametrize(
    "variant",
    [
        "plain",
        "accumulation",
        "unused",
        "fp16",
        "bf16",
        "fp16 hook",
        "bf16 hook",
        "own hook",
        "user",
    ],
)
def test_replicas_learn_and_agree(ranks, variant):
    first, second = (rank[variant] for rank in ranks)
    assert first["start"] != first["end"] == second["end"]
    assert first["lockstep"]


def test_replicas_that_drift_apart_are_noticed(ranks):
    assert ranks[0]["local hook"]["end"] != ranks[1]["local hook"]["end"]


def test_each_precision_and_hook_takes_effect(ranks):
    variants = ["plain", "fp16", "bf16", "fp16 hook", "bf16 hook"]
    assert len({ranks[0][variant]["end"] for variant in variants}) == len(variants)
    assert ranks[0]["own hook"]["end"] == ranks[0]["plain"]["end"]


def test_the_barrier_comes_at_every_step(ranks):
    assert [ranks[0][name]["barriers"] for name in ("plain", "barrier", "user")] == [0, 4, 4]


def test_a_cpu_reports_its_all_reduces_and_nothing_of_a_gpu(ranks):
    plain = ranks[0]["plain"]
    assert plain["all_reduce_s"] is None
    assert ranks[0]["no hook"]["all_reduce_s"] > 0
    assert plain["busy_s"] is plain["gpu_memory_bytes"] is plain["nvml_utilization"] is None
    assert ranks[0]["user"]["all_reduce_s"] is None


def test_a_ddp_model_is_restored_exactly(ranks):
    for rank in ranks:
        plain, disturbed = rank["losses"]
        assert plain == disturbed


def test_bad_hooks_are_refused(ranks):
    assert "must return a Future" in ranks[0]["futureless"]
    with pytest.raises(UserError, match=r"\(state, bucket\)"):
        timed_hook("os:getcwd", Spans(Clock()))


@dataclass
class Pair:
    label: torch.Tensor
    image: torch.Tensor


@pytest.mark.parametrize(
    "batch",
    [
        (IMAGES, LABELS),
        {"path": ["a", "b"], "weight": torch.ones(2), "y": LABELS, "x": {"pixels": IMAGES}},
        Pair(LABELS[:, None], IMAGES),
        [IMAGES.permute(0, 2, 3, 1).numpy(), LABELS.numpy(), np.array(["a", "b"])],
    ],
)
def test_images_and_labels_are_found_in_any_structure(batch):
    images, labels = images_and_labels(batch)
    assert images.data_ptr() == IMAGES.data_ptr()
    assert torch.equal(images, IMAGES) and torch.equal(labels, LABELS)


def test_a_real_model_trains_on_what_it_can_and_refuses_the_rest():
    step = step_of("model", "ShuffleNet_v2_x0_5", parallel="dp")
    for batch in [(IMAGES, LABELS), (IMAGES[:, :1] * 255).byte()]:
        before = step.checksum()
        step(batch)
        assert step.checksum() != before
    assert not step.lockstep and step.end().all_reduce_s is None
    with pytest.raises(UserError, match="holds 2×16"):
        step({"tokens": torch.zeros(2, 16)})
    with pytest.raises(UserError, match="cannot train on a 1×3×32×32 batch"):
        step(IMAGES[:1])


@pytest.mark.parametrize(
    ("kind", "name", "variant", "message"),
    [
        ("model", "resnet5O", {}, "did you mean resnet50"),
        ("model", "fcn_resnet50", {}, "no classifier"),
        ("model", "resnet18", {"parallel": "dp", "comm_hook": "fp16"}, "--parallel ddp"),
        ("user", "builtins:str", {}, "returned str"),
        ("user", "builtins:str", {"precision": "bf16"}, "--precision"),
        ("none", None, {"accumulation": 2}, "--accumulation"),
    ],
)
def test_bad_steps_are_refused(kind, name, variant, message):
    with pytest.raises(UserError, match=message):
        step_of(kind, name, **variant)


class LaggingClock(Clock):
    """Like a GPU's, it passes a mark only some time after the mark was made."""

    now = passed = 0

    def mark(self):
        return self.now

    def reached(self, mark):
        return mark <= self.passed


def test_marks_are_dropped_as_the_device_passes_them():
    clock = LaggingClock()
    spans = Spans(clock)
    for _ in range(100):
        close = spans.open()
        clock.now += 2
        close()
        clock.now += 1
        clock.passed = clock.now - 9
        assert len(spans._open) <= 4
    clock.passed = clock.now
    assert spans.take() == [2] * 100
    assert spans.take() == []


def test_overlapping_spans_count_once():
    clock = LaggingClock()
    spans = Spans(clock)
    outer, inner, later = spans.open(), spans.open(), spans.open()
    for clock.now, close in [(1, inner), (3, outer), (4, later)]:
        close()
    clock.passed = 4
    assert spans.take() == [3, 0, 1]
