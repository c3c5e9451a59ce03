import gc

import numpy as np
import psutil
import pytest

from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.loader.inspection.references import reachable
from ddp_bench.loader.safety.shared_pages import copied_bytes

ROWS = 150_000
MODULE_PATHS = []


def paths():
    return [f"/data/train/class_{row % 1000:04}/image_{row:09}.jpeg" for row in range(ROWS)]


def object_array():
    array = np.array(paths(), dtype=object)
    return lambda row: array[row]


def data_frame():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"path": pandas.Series(paths(), dtype=object)})
    return lambda row: frame.values[:, 0].tolist() if row == 0 else None


def module_list():
    MODULE_PATHS[:] = paths()
    return lambda row: MODULE_PATHS[row]


def records():
    table = {row: {"path": path, "box": [row + 0.5]} for row, path in enumerate(paths())}
    return lambda row: (table[row]["path"], table[row]["box"][0])


def growth(read):
    gc.disable()
    before = psutil.Process().memory_full_info().uss
    for row in range(ROWS):
        read(row)
    return psutil.Process().memory_full_info().uss - before


@pytest.mark.parametrize("build", [object_array, data_frame, module_list, records])
def test_the_estimate_is_what_a_fork_really_copies(build):
    read = build()
    estimate = copied_bytes(part for _, part in reachable([("read", read)]))
    real = run_isolated(lambda: growth(read), 100)
    MODULE_PATHS.clear()
    assert 0.7 * real < estimate < 2 * real


def test_arrays_of_numbers_and_repeated_objects_are_not_copied():
    held = np.zeros(10**6), ["the same"] * 10**6
    assert copied_bytes(held) < 10**5
