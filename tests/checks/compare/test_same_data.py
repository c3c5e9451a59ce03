"""The verdict on two versions' data, from readings whose differences are known."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from ddp_bench.checks.compare.duet import PairedStretch
from ddp_bench.checks.compare.readings import KeptField, Stretch, StretchReading
from ddp_bench.checks.compare.same_data import judge_data


def reading(number, values):
    kept = {"x": KeptField("float", np.array(values))}
    digests = {number: {"x": kept["x"].values.tobytes()}}
    return StretchReading(digests=digests, indices={number: ""}, kept=kept)


def version(*batches):
    """One batch is one stretch."""
    return SimpleNamespace(
        spec=SimpleNamespace(samples=8, batch_size=4),
        read_stretch=lambda stretch: reading(stretch.first_sample, batches[stretch.first_sample]),
    )


def judge(base, new):
    """In the timed rounds both stretches seemed to differ."""
    rounds = [PairedStretch(Stretch(n, 4), reading(n, [0.0]), reading(n, [1.0])) for n in (0, 1)]
    return judge_data(rounds, base, new, lambda: nullcontext(base))


def test_a_stretch_that_differed_only_by_its_order_hides_no_later_change():
    verdict, why = judge(version([1.0], [2.0]), version([1.0], [3.0]))
    assert verdict == "changed" and why.startswith("In batch 1, x has other values")


def test_stretches_that_agree_in_one_order_are_the_same():
    verdict, why = judge(version([1.0], [2.0]), version([1.0], [2.0]))
    assert (verdict, why) == ("same", "The 2 batches compared had the same bytes.")


def test_a_nan_that_stays_is_no_difference():
    _, why = judge(version([np.nan, 1, 2, 3], [0.0]), version([np.nan, 1, 2, 9], [0.0]))
    assert "in 25% of its entries" in why
