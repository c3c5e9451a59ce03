import json
import os
import subprocess
import sys

import pytest

from ddp_bench import compare

pytestmark = pytest.mark.slow
USERS_TEST = """
import time
class Data:
    def __len__(self):
        return 32
    def __getitem__(self, index):
        time.sleep(0.01)
        return index

def test_mine(loader_benchmark):
    trial = loader_benchmark(Data(), batch_size=4, **ARGUMENTS)
    assert 0 < trial.samples_per_s <= 100 * trial.world_size * 1.05
    assert (trial.gpu_utilization is not None) == ("step_time" in ARGUMENTS)
"""


def run_pytest(folder, source, *flags):
    (folder / "suite").mkdir(exist_ok=True)
    (folder / "suite/test_mine.py").write_text(source)
    plugins = ["-p", "ddp_bench.pytest_plugin"]
    own = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    return subprocess.run(
        [sys.executable, "-m", "pytest", *plugins, *flags],
        cwd=folder,
        env={**own, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )


def test_a_dataset_from_a_test_module_on_two_ranks(tmp_path):
    source = USERS_TEST + "ARGUMENTS = {'gpus': 2, 'step_time': 0.026}"
    flags = "-p benchmark --import-mode=importlib --benchmark-only --benchmark-min-rounds=3"
    done = run_pytest(tmp_path, source, *flags.split(), "--benchmark-save=base")
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(word in done.stdout for word in ("samples/s", "data wait", "memory", "emulated"))

    (saved,) = tmp_path.glob(".benchmarks/*/*.json")
    (benchmark,) = json.loads(saved.read_text())["benchmarks"]
    figures = benchmark["extra_info"]
    assert benchmark["stats"]["rounds"] == 3
    assert benchmark["stats"]["ops"] == pytest.approx(figures["samples_per_s"], rel=0.05)
    assert figures["data_wait"] > 0 and figures["peak_memory_bytes"] > 0
    with_itself = compare(saved, saved)
    assert with_itself.ratio == 1
    assert len(with_itself.cases[0].changes) == 3


@pytest.mark.parametrize("flags", ["-p benchmark --benchmark-disable", ""])
def test_it_still_measures_with_pytest_benchmark_disabled_or_absent(tmp_path, flags):
    done = run_pytest(tmp_path, USERS_TEST + "ARGUMENTS = {}", *flags.split())
    assert "1 passed" in done.stdout, done.stdout + done.stderr


def test_unused_it_imports_nothing_heavy(tmp_path):
    source = (
        "import sys\n"
        "def test_light():\n"
        "    assert 'ddp_bench.pytest_plugin' in sys.modules\n"
        "    assert not {'torch', 'numpy', 'pydantic', 'psutil'} & set(sys.modules)\n"
    )
    assert "1 passed" in run_pytest(tmp_path, source).stdout


def test_bad_input_is_one_line(tmp_path):
    source = (
        "import threading\n"
        "def test_a(loader_benchmark): loader_benchmark([1], workers=2)\n"
        "def test_b(loader_benchmark): loader_benchmark([1], gpus=[1, 2])\n"
        "def test_c(loader_benchmark): loader_benchmark([threading.Lock()])\n"
    )
    said = run_pytest(tmp_path, source).stdout
    assert "3 failed" in said and "Traceback" not in said
    assert all(words in said for words in ("num_workers?", "parametrize", "function that builds"))
