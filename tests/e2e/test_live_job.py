import json
import re
import sys
from pathlib import Path

import pytest

from tests.e2e.running import finish, start

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    script = Path(__file__).with_name("live_job.py")
    _, log = finish(start(sys.executable, script, folder, fork=True))
    return *(json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)), log


@pytest.mark.parametrize("way", ["spawned workers", "first", "again", "real step"])
def test_all_ranks_get_the_same_answer(job, way):
    assert job[0][way] == job[1][way]
    assert job[0][way]["num_workers"] > 0


def test_ranks_agree_on_a_hit_and_one_of_them_logs(job):
    assert job[2].count("ddp_bench: ") == 7
    assert "from the cache" in job[2]
    assert job[0]["again"] == job[0]["first"]


@pytest.mark.parametrize(
    ("way", "cause"),
    [
        ("fails", "rank 1: OSError: the disk is gone"),
        ("bad argument", "num_workers is -1"),
    ],
)
def test_one_ranks_trouble_is_an_error_on_all(job, way, cause):
    assert cause in job[0][way]
    assert cause in job[1][way]


def test_a_worker_that_dies_beside_the_real_step_costs_only_its_trial(job):
    assert job[0]["worker dies"] == job[1]["worker dies"]
    assert job[0]["worker dies"]["num_workers"] <= 1
    assert "rank 1" in job[0]["worker dies"]["said"][0]


@pytest.mark.parametrize("way", ["hangs", "worker hangs"])
def test_a_hang_on_one_rank_ends_the_tuning_and_not_the_job(job, way):
    assert job[0][way] == job[1][way]
    assert re.search("rank 1 is stuck|budget ran out", " ".join(job[0][way]["said"]))


def test_the_job_is_unharmed(job):
    assert [(rank["restored"], rank["still in step"]) for rank in job[:2]] == [(True, 2)] * 2
    assert job[0]["children"] == job[1]["children"] == 0


def test_audit_inside_the_job(job):
    assert job[0]["audit"] == job[1]["audit"] == [["padding", 1]]
