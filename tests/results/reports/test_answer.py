"""The first lines of a report. The figures are made up."""

import pytest

from ddp_bench.base.records.history import LoaderHistory, RatePoint
from ddp_bench.base.records.run import Diagnosis, Notice, Recommendation, WhatIf
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Observation, Trial
from ddp_bench.results.reports.answer import answer_of
from ddp_bench.results.reports.html import render_html
from ddp_bench.results.reports.text import render_brief
from tests.results.reports.made_runs import EMPTY, made_run

NOW = Settings.of(4)


def loader(name, purpose, seconds, waits, gains=(), framework=None):
    case = {"dataset": "Photos", "loader": name, "world_size": len(waits)}
    bottleneck = "step" if max(waits) < 0.08 else "cpu" if min(waits) > 0.08 else "straggler"
    times = {"seconds": seconds, "epoch_s": seconds, "steady_batch_s": 0.1, "start_s": 0.1}
    sums = {"batches": 100, "samples": 100, "epoch_samples": 100, "cpu_s": 0.0}
    seen = Observation(whole=True, wait_s=waits, step_s=seconds * (1 - max(waits)), **times, **sums)
    row = case | {"batch_size": 64, "step": purpose}
    figures = {"samples_per_s": 1240.0, "data_wait": sum(waits) / len(waits), "step_s": 0.04}
    trial = Trial(
        **row,
        **figures,
        settings=NOW,
        data_wait_by_rank=waits,
        bottleneck=bottleneck,
        observations=(seen,),
    )
    changes = [
        WhatIf(change=f"Change {n}.", gain=gain, measured=False) for n, gain in enumerate(gains)
    ]
    pick = {"settings": Settings.of(12), "gain_over_start": 2.1} if gains else {"settings": NOW}
    history = LoaderHistory(
        loader=name,
        purpose=purpose,
        initial_settings=NOW,
        batches=100,
        paused_s=0,
        step_core_wait=0,
        framework=framework,
        points=[RatePoint(at_s=s, samples_per_s=1240, data_wait=0.6) for s in (1, 2)],
        ranks=range(len(waits)),
        nodes=[rank // 8 for rank in range(len(waits))],
    )
    return {
        "trials": trial,
        "loaders": history,
        "diagnoses": Diagnosis(
            **case, bottleneck=bottleneck, what_ifs=changes, findings=["A cause."]
        ),
        "recommendations": Recommendation(**row, **pick, samples_per_s=1.0, predicted=True),
    }


def job(*loaders, warnings=0):
    parts = {name: tuple(each[name] for each in loaders) for name in loaders[0]}
    notices = tuple(Notice(kind="pauses", message=f"{n} " + "word " * 30) for n in range(warnings))
    run = {"command": "run", "complete": True, "seconds": 100.0, "warnings": notices}
    return EMPTY.model_copy(update=parts | run)


def test_one_sentence_and_three_things_to_do_best_first_in_a_few_lines():
    training = loader("train.py:88", "training", 80, (0.62,), gains=(2.5, 1.5, 1.2))
    validation = loader("train.py:90", "validation", 2, (0.9,), gains=(9.0,))
    lines = render_brief(job(training, validation, warnings=9)).splitlines()
    assert " ".join(lines[:2]) == (
        "train.py:88 waits for data 62% of the time (1,240 samples/s, 1 rank). "
        "The job could run up to 2.6× as fast."
    )
    assert lines[2:5] == [
        "  1. Change 0: 2.5×, predicted.",
        "  2. Set num_workers=12 (now 4): 2.1×, predicted.",
        "  3. Change 1: 1.5×, predicted.",
    ]
    assert lines[6].split()[:3] == ["train.py:88", "training", "80%"]
    assert len(lines) <= 13 and lines[-1].endswith("more warnings.")


def test_nothing_to_do_is_a_whole_answer():
    text = render_brief(job(loader("train.py:88", "training", 80, (0.02,))))
    assert "keeps up" in text.splitlines()[0] and "Nothing to do." in " ".join(text.split())
    assert "1." not in text.split()


def test_validation_leads_where_it_is_what_the_job_waits_for():
    training = loader("train.py:88", "training", 50, (0.02,))
    validation = loader("train.py:90", "validation", 40, (0.8,), gains=(3.0,))
    assert render_brief(job(training, validation)).startswith("train.py:90 waits for data 80%")


def test_a_cause_of_two_loaders_is_listed_once_and_two_causes_on_one_line_both_are():
    def with_changes(each, *changes):
        common = {"kind": "remove_cause", "cause": "cpu", "where": "a.py:9", "measured": False}
        found = [WhatIf(change=c, gain=3, stage=c[5:9], **common) for c in changes]
        return each | {"diagnoses": each["diagnoses"].model_copy(update={"what_ifs": found})}

    training = loader("train.py:88", "training", 50, (0.8,))
    validation = loader("train.py:90", "validation", 40, (0.8,))
    run = job(
        with_changes(training, "Drop Blur, 40%.", "Drop Warp, 30%."),
        with_changes(validation, "Drop Blur, 70%."),
    )
    assert [each.change for each in answer_of(run).actions] == [
        "Drop Blur, 40%.",
        "Drop Warp, 30%.",
    ]


def test_a_sweep_leads_with_real_data_on_the_most_ranks():
    run = made_run(("synthetic", "imagenet-style", "synthetic:cpu=5ms"))
    assert answer_of(run).verdict.startswith("imagenet-style, 2 ranks:")


@pytest.mark.parametrize(
    ("gain", "said"), [(2.0, "2.0× PyTorch's defaults"), (None, "among the fastest")]
)
def test_a_pick_claims_only_the_gain_that_stood_out_from_the_noise(gain, said):
    run = made_run(sizes=[1])
    pick = run.recommendations[0].model_copy(update={"gain_over_default": gain})
    first = answer_of(run.model_copy(update={"recommendations": (pick,)})).actions[0]
    assert first.gain == f"{said}, measured, emulated"


@pytest.mark.parametrize(("dataset", "advised"), [("synthetic", False), ("data.py:photos", True)])
def test_nobody_is_told_to_change_our_synthetic_data(dataset, advised):
    run, change = (
        made_run([dataset], [1]),
        WhatIf(change="Cut.", gain=2, measured=False, cause="cpu"),
    )
    diagnosis = run.diagnoses[0].model_copy(update={"what_ifs": (change,)})
    actions = answer_of(run.model_copy(update={"diagnoses": (diagnosis,)})).actions
    assert ("Cut." in [each.change for each in actions]) == advised


@pytest.mark.parametrize("framework", ["Trainer", None])
def test_only_trainer_is_offered_its_flags(framework):
    run = job(loader("train.py:88", "training", 80, (0.62,), (1.2,), framework))
    for text in (render_brief(run), render_html([run])):
        assert ("--dataloader_num_workers" in text) == bool(framework)


def test_the_page_has_a_strip_for_each_of_256_ranks_by_node():
    page = render_html([job(loader("train.py:88", "training", 80, (0.01,) * 255 + (0.6,), (2,)))])
    first_screen = page.partition("</section>")[0]
    assert first_screen.count('class="strip"') == 256 and "node 31: 248–255" in first_screen
    assert "waits for data 60%" in first_screen and 'title="rank 255: 60%"' in first_screen
