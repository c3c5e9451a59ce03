from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddp_bench.base.errors import UserError
from ddp_bench.base.records import parsing

seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("parse", "expected", "forms"),
    [
        (parsing.parse_seconds, 0.025, [0.025, "25ms", " 25 MS ", "2.5e-2", ".025s", "25000µs"]),
        (parsing.parse_seconds, 90, [90, "1.5m", "1m30s", "1:30", "0:01:30", timedelta(0, 90)]),
        (parsing.parse_bytes, 2**31, [2**31, "2GiB", "2g", "2048 Mi"]),
        (parsing.parse_bytes, 5e8, [5e8, "500MB", "0.5 gb"]),
        (parsing.parse_share, 0.05, [0.05, "5%", "5 %", ".05"]),
        (parsing.parse_ints, (0, 2, 4), ["0,2,4", "0, 2, 4,", "[0 2 4]", ["0,2", 4, 2.0]]),
        (parsing.parse_ints, (0, 1, 2), ["0-2", "0..2", "0 - 2", "0,1-2", range(3)]),
        (parsing.parse_bools, (True, False), ["True,False", "yes, no", ["ON", 0], [True, "off"]]),
    ],
)
def test_spellings_agree(parse, expected, forms):
    for form in forms:
        assert parse(form) == pytest.approx(expected), form


@pytest.mark.parametrize(
    ("parse", "forms"),
    [
        (parsing.parse_seconds, ["nan", float("inf"), "1e999", -1, "0,5", "2 weeks", True, ""]),
        (parsing.parse_bytes, ["nan", "1e999", "-1", "2 XB", "1,000"]),
        (parsing.parse_share, ["5", "101%", "-1%", "nan"]),
        (parsing.parse_ints, ["-1", "4-0", "1.5", True, "", "0-999999", range(10**30), "0 -2"]),
        (parsing.parse_bools, ["maybe", 2]),
        (parsing.parse_env, ["A", "A=1 B", "A='1", "1A=2"]),
    ],
)
def test_a_bad_value_is_refused_by_name(parse, forms):
    for form in forms:
        with pytest.raises(UserError, match=r"^--flag "):
            parse(form, "--flag")


@seeded
@given(st.lists(st.integers(0, 9999), min_size=1), st.sampled_from([",", ", ", " ", " , ", ";"]))
def test_a_list_keeps_its_order_without_repeats(numbers, separator):
    parsed = parsing.parse_ints(separator.join(map(str, numbers)))
    assert list(parsed) == sorted(set(numbers), key=numbers.index)


@seeded
@given(st.floats(0, 1e6).map(abs), st.sampled_from([("", 1), ("ms", 1e-3), (" min", 60)]))
def test_a_time_is_its_number_in_its_unit(number, unit):
    assert parsing.parse_seconds(f"{number}{unit[0]}") == pytest.approx(number * unit[1])
