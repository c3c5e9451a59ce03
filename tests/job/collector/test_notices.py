from ddp_bench.base.records.run import Notice
from ddp_bench.job.collector.notices import labelled


def test_a_warning_about_two_loaders_is_given_once_and_names_both():
    both, one = (Notice(kind="pauses", message=text) for text in ("of both.", "of one."))
    found = labelled([("a.py:1", both), ("a.py:1", one), ("a.py:2", both), ("a.py:2", both)])
    assert [notice.message for notice in found] == ["a.py:1, a.py:2: of both.", "a.py:1: of one."]
