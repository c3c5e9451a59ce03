import json
import time
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader, Dataset

from ddp_bench import autotune
from tests.e2e.running import finish, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]
SAMPLES = 96


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    script = Path(__file__).with_name("framework_job.py")
    finish(torchrun(script, folder, cwd=folder, HF_HUB_OFFLINE=1))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", ["lightning", "trainer", "accelerate"])
def test_the_framework_trains_with_the_pick_on_each_sample_once(ranks, name):
    first, second = (rank[name] for rank in ranks)
    assert first["picked"] == first["used"] == second["used"] > 0
    assert first["epoch"] == pytest.approx(64)  # it was tuned as split, not whole on each rank
    assert sorted(first["samples"] + second["samples"]) == list(range(64))


def test_one_reader_is_measured_as_one_and_reported_for_the_job(ranks):
    first, second = (rank["single reader"] for rank in ranks)
    assert first == second
    assert first["world_size"] == 2
    assert first["samples_per_s"] < 1.1 * 2 * 4 / 0.03  # the step's ceiling


def test_the_trainers_evaluation_stream_limits_its_workers(ranks):
    workers, warnings = ranks[0]["evaluation"]
    assert workers == 1
    assert "evaluation" in warnings


def test_the_trainers_accumulation_window_reaches_the_engine(ranks):
    assert ranks[0]["window"] == 4


def slowly(sample):
    time.sleep(0.015)
    return sample


class Hdf5(Dataset):
    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        import h5py

        if self.file is None:
            self.file = h5py.File(self.path)
        return slowly({"id": self.file["id"][index]})


def hdf5(folder):
    import h5py

    with h5py.File(folder / "data.h5", "w") as file:
        file["id"] = np.arange(SAMPLES)
    return Hdf5(folder / "data.h5")


def table(folder):
    import datasets

    return datasets.Dataset.from_dict({"id": range(SAMPLES)})


def table_rows(folder):
    return table(folder).with_transform(lambda rows: {"id": list(map(slowly, rows["id"]))})


def table_stream(folder):
    return table(folder).to_iterable_dataset(num_shards=4).map(slowly)


def shards(folder):
    import webdataset

    with webdataset.ShardWriter(str(folder / "%d.tar"), maxcount=24, verbose=0) as writer:
        for index in range(SAMPLES):
            writer.write({"__key__": str(index), "cls": index})
    urls = sorted(map(str, folder.glob("*.tar")))
    stream = webdataset.WebDataset(urls, shardshuffle=False).decode()
    return stream.map(lambda sample: slowly({"id": sample["cls"]}))


@pytest.mark.parametrize("build", [hdf5, table_rows, table_stream, shards])
def test_workers_are_added_and_no_sample_is_lost_or_repeated(tmp_path, build, forks, few_workers):
    data = build(tmp_path)
    found = autotune(data, batch_size=4, step_time=0.005, cache=False)
    assert found["num_workers"] > 1, str(found.report)
    ids = [int(one) for batch in DataLoader(data, batch_size=4, **found) for one in batch["id"]]
    assert sorted(ids) == list(range(SAMPLES))


def test_a_stateful_loader_keeps_its_place(tmp_path, few_workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(hdf5(tmp_path), batch_size=4, num_workers=1)
    batches = iter(loader)
    ids = next(batches)["id"].tolist()
    state = loader.state_dict()
    resumed = StatefulDataLoader(loader.dataset, batch_size=4, num_workers=1)
    resumed.load_state_dict(state)
    for one in (loader, resumed):
        assert autotune(one, step_time=0.005, cache=False)["num_workers"] > 1
    for rest in (batches, resumed):
        assert ids + [int(one) for batch in rest for one in batch["id"]] == list(range(SAMPLES))
