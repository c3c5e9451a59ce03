from dataclasses import replace

import pytest
from torch.utils.data import DataLoader, Subset

from ddp_bench.base.records.loader_spec import DatasetFacts, LoaderSpec, RankInfo
from ddp_bench.base.records.settings import Settings
from ddp_bench.loader.safety.describe import describe
from ddp_bench.loader.safety.inspection import inspect_loader
from ddp_bench.loader.safety.memory_budget import MemoryBudget
from ddp_bench.loader.safety.policy import SafetyPolicy
from tests.e2e.faults import Items

MB = 2**20
PLACE = RankInfo("here", 0, frozenset({0}), 1, 10_000 * MB, 10_000 * MB)
PLAIN = LoaderSpec(PLACE, None, 8, 125, 1000, False, "fork", False, False)
SETTINGS = {
    "0": Settings(),
    "1": Settings.of(1),
    "1p": Settings.of(1, persistent=True),
    "4": Settings.of(4),
    "4p": Settings.of(4, persistent=True),
}
GENERATOR = {"repeats_each_epoch": "dataset.rng", "repeats_in_workers": "dataset.rng"}


def safety(own, **facts):
    """Only the second rank's probe has found anything."""
    spec = replace(PLAIN, own_settings=SETTINGS.get(own))
    return SafetyPolicy([spec, replace(spec, facts=DatasetFacts(**facts))], lambda: None)


@pytest.mark.parametrize(
    ("own", "facts", "allowed"),
    [
        (None, {}, "0 1 1p 4 4p"),
        (None, GENERATOR, "0 1p"),
        ("1", GENERATOR, "0 1 1p"),
        ("4p", GENERATOR, "0 1p 4p"),
        ("4", GENERATOR, "0 1 1p 4 4p"),
        ("0", {"repeats_each_epoch": "dataset.epochs"}, "0 1p 4p"),
        ("0", {"mutator": "Tiles.close_mosaic"}, "0 1 4"),
        ("4p", {"mutator": "Tiles.close_mosaic"}, "0 1 1p 4 4p"),
        ("4", {"switch": "dataset.mosaic"}, "0 1 4"),
        ("0", {"switch": "dataset.mosaic"}, "0 1 1p 4 4p"),
        ("0", {"most_workers": 3}, "0 1 1p"),
        ("0", {"shared_file": "records"}, "0"),
        ("0", {"handles": ("dataset.link (socket)",)}, "0"),
    ],
)
def test_no_setting_adds_a_change_that_the_users_own_lacks(own, facts, allowed):
    check = safety(own, **facts)
    assert [name for name in SETTINGS if not check.objection(SETTINGS[name])] == allowed.split()


@pytest.mark.parametrize(
    ("own", "facts", "pick", "kinds"),
    [
        ("0", {}, "4", []),
        ("0", {}, "4p", ["persistent_workers"]),
        ("4p", {}, "4p", []),
        ("4", GENERATOR, "4", ["random_state"]),
        ("0", {"unverified_generator": "dataset.rng"}, "4", ["random_state"]),
    ],
)
def test_what_a_pick_implies_is_said(own, facts, pick, kinds):
    assert [notice.kind for notice in safety(own, **facts).notices(SETTINGS[pick])] == kinds


@pytest.mark.parametrize(
    ("facts", "fitting"),
    [
        ({}, "0 1 1p 4 4p"),
        ({"copied_bytes": 200 * MB}, "0 1 1p"),
        ({"retained_bytes": MB // 5}, "0 1 1p 4"),  # each persistent worker comes to cache it all
        ({"retained_bytes": 100 * MB}, "0 1 1p 4 4p"),  # so large that it must limit itself
    ],
)
def test_memory_counts_how_a_worker_grows(facts, fitting):
    budget = MemoryBudget([replace(PLAIN, facts=DatasetFacts(**facts))], 500 * MB)
    assert [name for name in SETTINGS if not budget.lacks(SETTINGS[name])] == fitting.split()


def test_workers_do_not_persist_where_set_epoch_would_miss_them():
    class Seasonal(Items):
        def set_epoch(self, epoch):
            self.epoch = epoch

    check = SafetyPolicy([describe(DataLoader(Subset(Seasonal(), [0])), True)], lambda: None)
    assert "set_epoch" in check.objection(SETTINGS["4p"])
    assert not check.objection(SETTINGS["4"])


class Tiles(Items):
    def close_mosaic(self):
        self.mosaic = False


def test_what_run_sees_without_reading_limits_its_advice():
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    spec = inspect_loader(stateful(Tiles()), PLACE)
    policy = SafetyPolicy([replace(spec, own_settings=Settings())])
    assert "Tiles.close_mosaic" in policy.objection(SETTINGS["4p"])
    assert [notice.kind for notice in policy.notices(SETTINGS["4"])] == ["saved_state"]
