"""The audit as a gate: data that cannot be read, `strict` and `allow`."""

import os
import signal
import time

import pytest
from torch.utils.data import DataLoader, IterableDataset

from ddp_bench import audit
from ddp_bench.base.errors import UserError
from ddp_bench.results.reports.audit import audit_text
from tests.e2e.running import program

pytestmark = pytest.mark.slow


class Rows:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.read(index)


class Stream(IterableDataset):
    def __init__(self, read, size=40):
        self.read, self.size = read, size

    def __iter__(self):
        return map(self.read, range(self.size))


def absent(index):
    raise FileNotFoundError("no image")


def crash(index):
    os.kill(os.getpid(), signal.SIGKILL)


UNREADABLE = {
    "raises": (DataLoader(Rows(absent), 2, num_workers=1), "no image"),
    "crashes": (DataLoader(Rows(crash), 2), "died"),
    "one sample": (DataLoader(Rows(lambda i: absent(i) if i == 7 else i), 2), "no image"),
    "collating": (DataLoader(Rows(lambda i: None), 2), "default_collate"),
    "late in a stream": (DataLoader(Stream(lambda i: absent(i) if i > 30 else i), 2), "no image"),
    "empty": (DataLoader(Stream(int, size=0), 2), "before its first batch"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_data_that_cannot_be_read_is_an_error(name):
    loader, cause = UNREADABLE[name]
    found = audit(loader)
    assert (found.ok, found.findings[0].kind) == (False, "unreadable")
    assert cause in found.findings[0].example


def test_a_read_that_hangs_is_an_error():
    found = audit(DataLoader(Rows(lambda index: time.sleep(600))), timeout=1)
    assert [finding.kind for finding in found.findings] == ["unreadable"]


def test_a_read_that_only_the_audit_makes_is_not_the_jobs_fault():
    loader = DataLoader(Rows(lambda i: absent(i) if i % 2 else i), sampler=range(0, 8, 2))
    found = audit(loader, allow="missing")
    assert found.ok
    assert "error missing (allowed)" in audit_text(found)
    assert any("no image" in gap.reason for gap in found.unchecked)


def test_strict_fails_on_checks_that_did_not_run_unless_they_are_allowed():
    loader, need_ranks = DataLoader(range(8)), ["overlap", "padding", "uneven_steps", "imbalance"]
    strict = audit(loader, strict=True, allow=need_ranks[1:])
    assert not strict.ok
    assert audit_text(strict).endswith("4 checks not run (3 allowed), which --strict fails on.")
    lenient = strict.model_copy(update={"strict": False, "allowed": ()})
    assert lenient.ok
    assert audit_text(lenient).endswith("\n0 errors, 0 warnings, 4 checks not run.")
    assert audit(loader, strict=True, allow=need_ranks).ok


def test_the_flags_decide_the_exit_status():
    command = "audit", "--dataset", "synthetic:samples=8,shape=4", "--gpus", 1, "--num-workers", 0
    flags = "--strict", "--allow", "overlap", "--allow", "padding"
    text, _ = program(*command, *flags, status=1, fork=True)
    assert "(2 allowed), which --strict fails on." in text


def test_an_unknown_kind_is_refused_before_anything_runs():
    with pytest.raises(UserError, match=r"overlap, padding.*not 'overlaps'"):
        audit(command=["no-such-program"], allow=["overlaps"])
