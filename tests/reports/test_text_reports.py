import csv
import io
import json
import re

import pytest
from markdown_it import MarkdownIt

from ddp_bench import units
from ddp_bench.reports.csv import render_csv
from ddp_bench.reports.json import render_json
from ddp_bench.reports.markdown import render_markdown
from ddp_bench.reports.text import render_recommendations, render_run
from ddp_bench.schema.case import Variant
from ddp_bench.schema.run import Run
from tests.reports.made_runs import CPU, EMPTY, GPU, made_run

AWKWARD = "=1+1 <b>a</b> *b* _c_ `d` [e](f) | &amp; \x1b[31m\n# g"


@pytest.mark.parametrize("gpu", [False, True])
def test_the_table_fits_100_columns(gpu):
    run = made_run(["/data/" + "long" * 60], (1, 1024), gpu=gpu, scale=30000, text="word " * 50)
    assert max(map(len, render_run(run).splitlines())) <= 100


def test_trials_are_ranked_and_the_pick_is_marked():
    lines = render_run(made_run(sizes=[1])).splitlines()
    rows = [line for line in lines if line.endswith("  cpu")]
    rates = [int(re.search(r"(\d+) +±", row)[1]) for row in rows]
    assert rates == [394, 391, 371, 365, 340, 310, 200]
    assert [row[0] for row in rows] == list(" *    b")
    assert "  - failed at num_workers=8, prefetch_factor=2: a worker died in decode" in lines


def test_the_line_to_paste_is_python_even_when_wrapped():
    run = made_run(sizes=[1], gpu=True)
    call = re.search(r"DataLoader\(.*?\)", render_recommendations(run), re.S)[0]
    arguments = eval(call, {"DataLoader": lambda data, **kwargs: kwargs, "dataset": None})
    assert "\n" in call
    assert arguments == {"batch_size": 64, **run.recommendations[0].settings}


def test_only_an_emulated_run_says_so():
    emulated, real = render_run(made_run()), render_run(made_run(gpu=True))
    assert "pin_memory is not measured" in emulated and " pin " not in emulated
    assert "391 samples/s (emulated); up to 2.0× PyTorch's defaults; 1.05× the rule" in emulated
    assert "emulated" not in real and "up to" not in real and " pin " in real


def test_sections_come_in_order_with_the_diagnosis_last():
    parts = {"nodes": (CPU, GPU), "slowest_node": 1, "replicas_agree": False}
    text = " ".join(render_run(made_run().model_copy(update=parts)).split())
    order = ["warm cache", "Recommended for", "Loading stops scaling past 1 rank", "Strategies"]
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
    assert {units.rate(None), units.share(None), units.size(None)} == {"-"}


def test_users_text_stays_text_in_a_terminal():
    text = render_run(made_run([AWKWARD], text=AWKWARD))
    assert "\x1b" not in text and r"\x1b[31m # g" in text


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
