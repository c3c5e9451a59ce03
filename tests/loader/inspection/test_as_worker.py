import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ddp_bench.loader.inspection.as_worker import acting_as_worker, read_batch
from ddp_bench.trials.steps.restore import preserved_random_state


class Draws(Dataset):
    """Each sample shows all that a dataset can see of its worker."""

    started_by = None

    def __len__(self):
        return 4

    def __getitems__(self, indices):
        info = get_worker_info()
        draws = random.random(), np.random.rand(), torch.rand(1).item()
        return [
            (index, info.id, info.num_workers, info.seed, self.started_by, *draws)
            for index in indices
        ]


def start(worker):
    get_worker_info().dataset.started_by = worker


def test_a_batch_is_the_one_that_a_real_worker_makes(forks):
    loader = DataLoader(Draws(), 2, num_workers=2, worker_init_fn=start, collate_fn=list)
    first, second = loader
    base_seed = first[0][3]
    with preserved_random_state(), acting_as_worker(loader, 1, 2, base_seed):
        assert read_batch(loader.dataset, [2, 3]) == second
    assert get_worker_info() is None
