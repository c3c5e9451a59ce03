"""`report FOLDER`, which ranks many runs by the time that they lost."""

import csv
import io
import json
from pathlib import Path

import pytest

from ddp_bench.base.errors import UserError
from ddp_bench.results.reports.fleet import by_name, read_fleet
from ddp_bench.results.reports.fleet_formats import render_fleet

STORED = Path(__file__).parents[1] / "store/format-1"
WATCHED = json.loads((STORED / "tuned-run.json").read_text())
AWKWARD = "=<b>a|b</b> [x](y)\x1b[31m"


def store(folder, document):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(document))


def job(name, ranks, **fields):
    return WATCHED | {"slurm_job_name": name, "job_ranks": ranks, "complete": True, **fields}


@pytest.fixture
def fleet(tmp_path):
    store(tmp_path / "a/1", job("small", 2))
    store(tmp_path / "b/deep/2", job("small", 3, complete=False))
    store(tmp_path / "a/3", job(AWKWARD, 4))
    store(tmp_path / "old", WATCHED)
    store(tmp_path / "sweep", json.loads((STORED / "h100-default-sweep.json").read_text()))
    store(tmp_path / "cut", {})
    (tmp_path / "cut/run.json").write_text(json.dumps(WATCHED)[:500])
    (tmp_path / "a/3/report.html").write_text("")
    return read_fleet(tmp_path)


def test_runs_are_ranked_and_those_of_one_name_are_summed(fleet):
    assert [each.ranks for each in fleet.jobs[:2]] == [4, 3]
    small, awkward, old = by_name(fleet.jobs)
    assert (small.name, small.runs, small.remarks) == ("small", 2, ("unfinished",))
    assert small.lost_rank_hours == pytest.approx(awkward.lost_rank_hours * 5 / 4)
    assert 0 < small.wait < 1
    assert old.name.endswith(".py") and "earlier release" in old.remarks


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("srun -m block python train.py", "train.py"),
        ("python -m accelerate.commands.launch src/train.py", "train.py"),
        ("torchrun --nproc-per-node=2 -m project.train", "project.train"),
        ("./go.sh", "go.sh"),
    ],
)
def test_a_job_is_named_after_its_script(tmp_path, command, name):
    store(tmp_path / "run", job(None, 2, options={"command": command.split()}))
    assert read_fleet(tmp_path).jobs[0].name == name


def test_what_cannot_be_ranked_is_listed_with_its_reason(fleet):
    reasons = {Path(each.run_dir).name: each.reason for each in fleet.left_out}
    assert reasons.keys() == {"cut", "sweep"} and "not a watched job" in reasons["sweep"]
    for form in ("table", "markdown", "csv", "html", "json"):
        assert "not a watched job" in render_fleet(fleet, form, Path())


def test_a_name_stays_text_in_every_format(fleet, tmp_path):
    table, markdown, sheet, page = (
        render_fleet(fleet, form, tmp_path) for form in ("table", "markdown", "csv", "html")
    )
    assert "\x1b" not in table and "a|b" in table
    assert "<b>" not in markdown.replace("\\<", "") and "a|b" not in markdown
    assert not any(row["name"].startswith("=") for row in csv.DictReader(io.StringIO(sheet)))
    assert "<b>a" not in page and "&lt;b&gt;a|b" in page
    assert 'href="./a/3/report.html"' in page and "a/1/report.html" not in page


@pytest.mark.parametrize(("on_gpus", "unit"), [(True, "GPU-hours"), (False, "rank-hours")])
def test_they_are_gpu_hours_only_where_the_ranks_had_gpus(tmp_path, on_gpus, unit):
    store(tmp_path / "1", job("a", 8, ranks_had_gpus=on_gpus))
    assert unit in render_fleet(read_fleet(tmp_path), "table", tmp_path).splitlines()[0]


def test_a_folder_without_runs_is_an_error(tmp_path):
    with pytest.raises(UserError, match="holds no stored run"):
        read_fleet(tmp_path)
