import json
from pathlib import Path

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.config import read_config
from ddp_bench.base.records.options import Options, parse_options
from ddp_bench.base.records.parsing import parse_env

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
KEYS = st.sampled_from(list(Options.model_fields))
SCALARS = st.one_of(
    st.booleans(),
    st.integers(-2, 70),
    st.floats(),
    st.text(max_size=8),
    st.text("0123456789,-. ems=A'", max_size=8),
    st.sampled_from(["none", "a100", "fp16,bf16", "dp", "cold", "exact", "A='1 2' B=", "f.py:g"]),
)
VALID = st.fixed_dictionaries(
    {},
    optional={
        "num_workers": st.lists(st.integers(0, 1024), min_size=1, max_size=4, unique=True),
        "pin_memory": st.lists(st.booleans(), min_size=1, unique=True),
        "dataset": st.lists(
            st.sampled_from(["a b", "synthetic:cpu=1ms,wait=0", "数据"]), max_size=1
        ),
        "step_time": st.floats(1e-4, 10),
        "allow_busy_gpus": st.booleans(),
    },
)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return tmp_path_factory.mktemp("config") / "study.toml"


def test_python_values_and_typed_text_mean_the_same():
    typed = {"dataset": ["~/a,b"], "num_workers": ["0, 2", "2"], "step_time": "25ms", "gpus": "2"}
    python = {
        "dataset": Path.home() / "a,b",
        "num_workers": numpy.array([0, 2]),
        "step_time": 0.025,
        "gpus": 2,
        "budget": None,
        "pin_memory": [],
    }
    expected = Options(
        dataset=(f"{Path.home()}/a,b",), num_workers=(0, 2), step_time=0.025, gpus=[2]
    )
    assert parse_options(typed) == parse_options(python) == expected


def test_environments():
    env = parse_options({"env": ["", "default", "A=0,1  B='x y'", {"C": 1}]}).env
    assert [parse_env(text) for text in env] == [{}, {"A": "0,1", "B": "x y"}, {"C": "1"}]


def test_a_flag_wins_over_the_config_and_over_its_rivals_there(config):
    config.write_text('model = "resnet18"\nbatch-size = 8\ngpus = 4\nbudget = "2m"\nout = "here"')
    options = parse_options({"emulate": "A100", "global_batch_size": 64, "gpus": "1,2"}, config)
    assert options == Options(emulate="a100", global_batch_size=64, gpus=(1, 2), budget=120)
    assert read_config(config)["out"] == "here"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"num_worker": 2}, "did you mean num_workers"),
        ({"model": "none", "step_time": 1}, "--model and --step-time exclude"),
        ({"batch_size": 8, "global_batch_size": 8}, "exclude each other"),
        ({"global_batch_size": 64, "gpus": "1-3"}, "does not divide among 3"),
        ({"global_batch_size": "64,128"}, "takes one value"),
        ({"num_workers": "0-99999999999"}, "limit of 1,024"),
        ({"gpus": 1025}, "limit of 1,024"),
        ({"gpus": 0}, "from 1"),
        ({"num_workers": "0-999", "gpus": "1-3"}, "3,000 combinations and the limit is 2,000"),
        ({"step_time": 0}, "--model none"),
        ({"learning_rate": "nan"}, "above 0"),
        ({"sampler": "bucket"}, "did you mean buckets"),
        ({"dataset": [""]}, "a name or a path"),
        ({"dataset": print}, "as text"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(UserError, match=message):
        parse_options(values)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"num-wokers = 2", r"study\.toml: did you mean num_workers"),
        (b"gpus = 1\npin_memory = True", "not valid TOML.*line 2"),
        (b"num-workers = 1\nnum_workers = 2", "twice"),
        (b"[sweep]\ngpus = 1", "top level"),
        (b"json = true", "pass --json"),
        (b"gpus = -1", r"gpus in .*study\.toml cannot be '-1'"),
        (b"dataset = '\xe9'", "save it as UTF-8"),
    ],
)
def test_config_refusals(config, content, message):
    config.write_bytes(content)
    with pytest.raises(UserError, match=message):
        parse_options({}, config)


def test_a_missing_config_is_named(tmp_path):
    with pytest.raises(UserError, match=r"Cannot read .*gone\.toml"):
        parse_options({}, tmp_path / "gone.toml")


@seeded
@given(st.dictionaries(KEYS, SCALARS | st.lists(SCALARS, max_size=3), max_size=2))
def test_any_flags_are_refused_in_one_line_or_survive_being_stored(values):
    try:
        options = parse_options(values)
    except UserError as error:
        assert len(str(error).splitlines()) == 1
    else:
        stored = json.loads(json.dumps(options.model_dump(mode="json"), allow_nan=False))
        assert parse_options(stored) == Options(**stored) == options


@seeded
@given(
    VALID,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from("-_"),
)
def test_a_config_means_the_same_however_it_is_saved(config, values, encoding, newline, dash):
    values = {key: value for key, value in values.items() if value != []}
    lines = [
        f"{k.replace('_', dash)} = {json.dumps(v, ensure_ascii=False)}" for k, v in values.items()
    ]
    config.write_bytes(newline.join(["# a study", *lines]).encode(encoding))
    assert parse_options({}, config) == Options(**values)


@seeded
@given(st.binary(max_size=30) | st.builds("{} = {!r}".format, KEYS, SCALARS).map(str.encode))
def test_any_config_is_read_or_refused_in_one_line(config, content):
    config.write_bytes(content)
    try:
        options = parse_options({}, config)
    except UserError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert parse_options(options.model_dump(mode="json")) == options


def test_the_examples_describe_their_studies():
    folder = Path(__file__).parents[3] / "examples"
    studies = {path.stem: parse_options({}, path) for path in folder.glob("*.toml")}
    assert studies["pinning"].pin_memory == studies["pinning"].persistent_workers == (False, True)
    assert studies["strategies"].model and studies["strategies"].precision == ("off", "bf16")
    assert studies["scaling"].gpus == (1, 2, 3, 4)
