from types import SimpleNamespace

import pytest

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.options import parse_options
from ddp_bench.trials.engine import cases


def plan(**flags):
    return cases.plan(parse_options({"gpus": 1, **flags}), SimpleNamespace(size=None))


def test_pipelines_are_planned_for_images_only():
    def planned(**flags):
        found = plan(pipeline="pillow,tensor", step_time=0.01, **flags)
        return [(case.dataset, case.variant.pipeline) for case in found]

    images = [("imagenet-style", "pillow"), ("imagenet-style", "tensor")]
    assert planned() == images
    assert planned(dataset=["synthetic", "imagenet-style"]) == [("synthetic", None), *images]
    with pytest.raises(UserError, match="imagenet-style or an image folder"):
        planned(dataset="synthetic")


def test_spdl_is_refused_where_it_is_not_installed(monkeypatch):
    monkeypatch.setattr(cases, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install spdl-core"):
        plan(pipeline="spdl", step_time=0.01)


def test_the_hosts_part_cannot_be_longer_than_a_cards_step():
    assert plan(emulate="a100", step_cpu="30ms", batch_size=128)[0].step.cpu_seconds == 0.03
    with pytest.raises(UserError, match="takes 26 ms on the emulated a100 at a batch of 64"):
        plan(emulate="a100", step_cpu="30ms", batch_size="128,64")
    with pytest.raises(UserError, match="part of --step-time"):
        plan(step_time="20ms", step_cpu="30ms")
