import csv
import io
import json
import re
import textwrap

import pytest
from markdown_it import MarkdownIt

from ddp_bench.base import units
from ddp_bench.base.records.case import Variant
from ddp_bench.base.records.run import Notice, Run, WhatIf
from ddp_bench.base.records.settings import Settings
from ddp_bench.results.reports.csv import render_csv
from ddp_bench.results.reports.json import render_json
from ddp_bench.results.reports.markdown import render_markdown
from ddp_bench.results.reports.text import render_recommendations, render_run
from tests.results.reports.made_runs import CPU, EMPTY, GPU, made_run

AWKWARD = "=1+1 <b>a</b> *b* _c_ `d` [e](f) | &amp; \x1b[31m\x1b[2J\n# g"


@pytest.mark.parametrize("gpu", [False, True])
def test_the_table_fits_100_columns(gpu):
    run = made_run(["/data/" + "long" * 60], (1, 1024), gpu=gpu, scale=30000, text="word " * 50)
    assert max(map(len, render_run(run).splitlines())) <= 100


def test_settings_that_were_never_measured_are_not_called_the_fastest():
    (pick,) = made_run(sizes=[1]).recommendations
    unmeasured = dict.fromkeys(("samples_per_s", "gain_over_default", "gain_over_rule"))
    pick = pick.model_copy(update={"settings": Settings(), **unmeasured})
    text = render_run(EMPTY.model_copy(update={"recommendations": (pick,)}))
    assert "num_workers=0\n  not measured" in text and "faster" not in text


def test_trials_are_ranked_and_the_pick_is_marked():
    lines = render_run(made_run(sizes=[1])).splitlines()
    rows = [line for line in lines if line.endswith("  cpu")]
    rates = [int(re.search(r"(\d+) +±", row)[1]) for row in rows]
    assert rates == [394, 391, 371, 365, 340, 310, 200]
    assert [row[0] for row in rows] == list(" *    b")
    assert "  - failed at num_workers=8, prefetch_factor=2: a worker died in decode" in lines


def test_the_line_to_paste_has_only_the_settings():
    run = made_run(sizes=[1], gpu=True)
    text = render_recommendations(run)
    arguments = eval(f"dict({re.search('(?m)^  (num_workers=.*)', text)[1]})")
    assert Settings(**arguments) == run.recommendations[0].settings
    assert "DataLoader(" not in text and "batch_size" not in text and "Trainer" not in text


def test_recommend_shows_the_interval_and_the_warnings():
    run = made_run(sizes=[1])
    update = {"interval": (380.0, 402.0), "gain_over_default": None, "gain_over_rule": None}
    pick = run.recommendations[0].model_copy(update=update)
    warning = Notice(kind="noisy", message="Another program was running.")
    run = run.model_copy(update={"recommendations": (pick,), "warnings": (warning,)})
    text = render_recommendations(run)
    assert "95% CI 380 to 402" in text and warning.message in text and "defaults" not in text


@pytest.mark.parametrize(("wait", "enough"), [(0.01, True), (0.68, False)])
def test_the_defaults_are_not_called_enough_beside_a_large_wait(wait, enough):
    run = made_run(sizes=[1])
    update = {"settings": Settings(), "data_wait": wait, "bottleneck": None}
    trial = run.trials[1].model_copy(update=update)
    pick = run.recommendations[0].model_copy(update={"settings": Settings()})
    text = render_run(run.model_copy(update={"trials": (trial,), "recommendations": (pick,)}))
    assert ("defaults are enough" in " ".join(text.split())) == enough


def test_the_share_of_the_ceiling_has_a_column_and_a_legend():
    run = made_run(sizes=[1], gpu=True, scale=30)
    trials = tuple(trial.model_copy(update={"ceiling_share": 0.77}) for trial in run.trials)
    text = render_run(run.model_copy(update={"trials": trials}))
    assert "77%" in text and "ceiling: the rate" in " ".join(text.split())
    assert max(map(len, text.splitlines())) <= 100


def test_a_what_if_shows_its_gain_its_basis_and_its_code():
    code = 'def f(x):\n    return "```" + x'
    changes = (
        WhatIf(change="Send uint8.", code=code, gain=1.5, measured=True, cores_freed=2.0),
        WhatIf(change="Add cores.", gain=1.9, measured=False),
    )
    run = made_run(sizes=[1])
    diagnosis = run.diagnoses[0].model_copy(update={"what_ifs": changes})
    run = run.model_copy(update={"diagnoses": (diagnosis,)})
    text = " ".join(render_run(run).split())
    assert "1.5× the rate, or 2.0 cores freed on each rank (measured, emulated)" in text
    assert "1.9× the rate (predicted, emulated)" in text
    assert textwrap.indent(code, "    ") in render_run(run)
    assert f"{code}\n" in [token.content for token in MarkdownIt().parse(render_markdown(run))]


def test_only_an_emulated_run_says_so():
    emulated, real = render_run(made_run()), render_run(made_run(gpu=True))
    assert "pin_memory is not measured" in emulated and " pin " not in emulated
    assert "391 samples/s (emulated, 95% CI" in emulated and "up to 2.0× PyTorch's" in emulated
    assert "emulated" not in real and "up to" not in real and " pin " in real


def test_the_answer_comes_first_and_the_diagnosis_last():
    parts = {"nodes": (CPU, GPU), "slowest_node": 1, "replicas_agree": False}
    text = " ".join(render_run(made_run().model_copy(update=parts)).split())
    order = [
        "the best settings give",
        "1. Set num_workers=2",
        "warm cache",
        "Recommended for",
        "Loading stops scaling past 1 rank",
        "Strategies",
    ]
    order += ["is node 1", "parameters differ", "Diagnosis", "Make decode cheaper"]
    assert sorted(order, key=text.index) == order


def test_a_variant_is_never_ranked_among_loader_settings():
    run = made_run(sizes=[1])
    other = {"variant": Variant(accumulation=8), "samples_per_s": 777.0, "interval": None}
    trials = (*run.trials, run.trials[3].model_copy(update=other))
    sections = render_run(run.model_copy(update={"trials": trials})).split("\n\n")
    (section,) = [section for section in sections if "777" in section]
    assert "accumulation=8" in section and "391" not in section


def test_an_empty_run_says_how_to_finish_it():
    assert "--resume" in render_run(EMPTY) and "No trial has finished" in render_markdown(EMPTY)


def test_digits_follow_the_noise():
    shown = [units.rate(1234.5, (1234.5 - half, 1234.5 + half)) for half in (0.01, 5, 50, 500)]
    assert shown == ["1,234", "1,234", "1,230", "1,200"]
    assert units.margin(100, (90, 125)) == "±25%"
    assert (units.margin(100, (2, 5000)), units.span(100, (2, 5000))) == ("wide", None)
    assert {units.rate(None), units.share(None), units.size(None)} == {"-"}


def test_users_text_stays_text_in_a_terminal():
    text = render_run(made_run([AWKWARD], text=AWKWARD))
    assert "\x1b" not in text and "[31m" not in text and r"\x1b[2J # g" in text


def test_users_text_stays_text_in_markdown():
    parser = MarkdownIt().enable("table")
    plain = parser.render(render_markdown(made_run()))
    awkward = parser.render(render_markdown(made_run([AWKWARD], text=AWKWARD)))
    assert "<table>" in plain and "&lt;b&gt;a&lt;/b&gt; *b* _c_ `d` [e](f) | &amp;amp;" in awkward
    assert re.findall(r"<\w+", awkward) == re.findall(r"<\w+", plain)


def test_csv_is_unrounded_and_holds_no_formula():
    runs = [made_run([AWKWARD], [1]), made_run(sizes=[1], gpu=True)]
    rows = list(csv.DictReader(io.StringIO(render_csv(runs))))
    assert len(rows) == 16 and rows[0]["dataset"].startswith("'=1+1")
    assert rows[3]["samples_per_s"] == "391.37" and rows[3]["batch_wait_p99_s"] == "0.2"
    assert (rows[7]["status"], rows[7]["samples_per_s"]) == ("failed", "")
    assert rows[8]["machine"] == GPU.id


def test_json_reads_back_as_the_same_run():
    run = made_run(["数据"])
    text = render_json(run)
    assert text.isascii() and Run(**json.loads(text)) == run
