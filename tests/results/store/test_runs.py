import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddp_bench.base.errors import UserError
from ddp_bench.results.reports.html import render_html
from ddp_bench.results.reports.text import render_run
from ddp_bench.results.store.runs import RunFolder, load_run

FORMAT_1 = Path(__file__).with_name("format-1")  # as a release wrote it: never edit it
STORED = json.loads((FORMAT_1 / "run.json").read_text())
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_run_of_format_1_opens_whole():
    run = load_run(FORMAT_1)
    assert holds(run.model_dump(mode="json"), STORED)
    assert "Recommended for" in render_run(run)
    assert "<svg" in render_html([run])


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({**STORED, "format": 2}))
    with pytest.raises(UserError, match=r"format 2.*upgrade"):
        load_run(tmp_path)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data())
def test_any_damage_is_refused_in_one_line_or_harmless(tmp_path_factory, data):
    document = json.loads(json.dumps(STORED))
    inner = data.draw(st.sampled_from([document, document["machine"], document["trials"][0]]))
    inner[data.draw(st.sampled_from(sorted(inner)))] = data.draw(JSON)
    text = json.dumps(document)
    file = tmp_path_factory.getbasetemp() / "damaged.json"
    file.write_text(text[: data.draw(st.none() | st.integers(0, len(text)))])
    try:
        assert load_run(file).format == 1
    except UserError as error:
        assert "\n" not in str(error)


def test_trials_stored_one_by_one_are_read_and_a_second_writer_is_refused(tmp_path):
    run = load_run(FORMAT_1)
    begun = {"trials": (), "recommendations": (), "complete": False}
    folder = RunFolder.create(tmp_path, run.model_copy(update=begun))
    for place, trial in enumerate(run.trials):
        folder.save_trial(place, trial)
    read = load_run(folder.path)
    assert read.trials == run.trials
    assert [p.settings for p in read.recommendations] == [p.settings for p in run.recommendations]
    with pytest.raises(UserError, match="Another sweep"):
        RunFolder(folder.path)
    folder.close()


@pytest.mark.parametrize("version", [1.0, "1"])
def test_a_format_that_another_program_has_respelled_still_opens(tmp_path, version):
    (file := tmp_path / "run.json").write_text(json.dumps(STORED | {"format": version}))
    assert load_run(file).format == 1
