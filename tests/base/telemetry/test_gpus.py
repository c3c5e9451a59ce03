"""The real pynvml against a stand-in for the driver's library."""

import ctypes.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ddp_bench.base.telemetry import gpus, nvml

# The loader reads LD_LIBRARY_PATH only at start, so one child answers all the questions.
ANSWERER = """
import json, os, sys, time
from ddp_bench.base.telemetry import gpus, machine, nvml

def sizes():
    return [gpu.memory_bytes >> 30 for gpu in gpus.visible_gpus()]

def sampled(*uuids):
    sampler = nvml.UtilizationSampler(uuids, period_s=0.001)
    sampler.start()
    while sampler._thread.is_alive() and not sampler._readings and uuids[0] != MIG:
        time.sleep(0.001)
    time.sleep(0.02)
    return sampler.stop()

MIG = "MIG-dddddddd-dddd-dddd-dddd-dddddddddddd"
for line in sys.stdin:
    question, stand_in, visible = json.loads(line)
    os.environ["STAND_IN"] = stand_in
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    print(json.dumps(eval(question)), flush=True)
"""
SECOND = "GPU-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb"
THIRD = "GPU-cccccccc-cccc-cccc-cccc-cccccccccccc"


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("the stand-in library needs gcc")
    folder = tmp_path_factory.mktemp("driver")
    library, source = folder / "libnvidia-ml.so.1", Path(__file__).with_name("nvml_stand_in.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    shutil.copy(library, folder / "libcuda.so.1")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    with subprocess.Popen(
        [sys.executable, "-c", ANSWERER],
        env=os.environ | {"LD_LIBRARY_PATH": path},
        cwd=Path(__file__).parents[3],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as child:

        def ask(question, stand_in="", visible=None):
            print(json.dumps([question, stand_in, visible]), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield ask


@pytest.mark.parametrize(
    ("visible", "gib"),
    [
        (None, [16, 32, 80]),
        ("2,0", [80, 16]),
        ("2, 1", [80, 32]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("1,7,0", [32]),
        ("1,1", []),
        (f"{THIRD},GPU-aa", [80, 16]),
        ("GPU-", []),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(ask, visible, gib):
    assert ask("sizes()", visible=visible) == gib


@pytest.mark.parametrize(
    ("visible", "gib"),
    [
        (None, [5]),
        ("1", [5]),
        ("0,2", [16, 80]),
        ("MIG-eeee", [10]),
        ("MIG-eeee,MIG-dddd", [10]),
        (f"MIG-{SECOND}/1/0", [5]),
        ("MIG-ffff", []),
    ],
)
def test_a_process_sees_one_mig_instance(ask, visible, gib):
    assert ask("sizes()", "mig", visible) == gib


def test_unlike_cards_come_in_the_order_that_cuda_gives(ask):
    assert ask("sizes()", "mixed") == [80, 16, 32]


def test_busy_gpus_are_those_of_other_processes_among_the_ones_we_would_use(ask):
    assert ask("gpus.busy_gpus(3)") == []
    assert ask("gpus.busy_gpus(2)", "shared") == []
    assert ask("gpus.busy_gpus(1)", "shared", "2,0") == ["GPU 0 (Card) is in use by process 1"]


def test_a_job_that_nvml_does_not_list_is_known_by_its_use(ask):
    busy = ["GPU 1 (Card) has 20 GiB in use", "GPU 2 (Card) is 97% busy"]
    assert ask("gpus.busy_gpus(3)", "container") == busy


def test_an_mps_server_or_a_desktop_makes_no_gpu_busy_but_work_on_it_does(ask):
    assert ask("gpus.busy_gpus(3)", "services") == ["GPU 2 (Card) is 97% busy"]


@pytest.mark.parametrize(("hip", "names"), [("'6.2.41133'", ["MI300X"] * 2), ("None", [])])
def test_a_rocm_build_of_torch_is_asked_for_its_gpus(tmp_path, hip, names):
    (fake := tmp_path / "torch").mkdir()
    (fake / "version.py").write_text(f"from typing import Optional\nhip: Optional[str] = {hip}\n")
    (fake / "__init__.py").write_text(
        "from types import SimpleNamespace as Of\n"
        "gpu = Of(name='MI300X', total_memory=2**37)\n"
        "cuda = Of(device_count=lambda: 2, get_device_properties=lambda index: gpu)\n"
    )
    code = (
        "from ddp_bench.base.telemetry import gpus; print(*(g.name for g in gpus.visible_gpus()))"
    )
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[3])])
    env = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    shown = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert shown.split() == names


def test_utilization_follows_the_uuid_whatever_the_order(ask):
    assert ask(f"sampled({THIRD!r})", visible="2,0") == pytest.approx(0.2)
    assert ask(f"sampled({SECOND!r}, {THIRD!r})") == pytest.approx(0.15)


def test_utilization_that_cannot_be_read_is_none(ask):
    assert ask("sampled(MIG)", "mig") is None
    assert ask("sampled('GPU-unknown')") is None
    assert ask(f"sampled({THIRD!r})", "unloaded") is None


def test_a_library_whose_driver_is_not_loaded_shows_nothing(ask):
    assert ask("[sizes(), gpus.busy_gpus(1)]", "unloaded") == [[], []]


def test_a_driver_whose_strings_are_not_utf8_still_shows_its_gpus(ask):
    assert ask("sizes()", "garbled", "2,0") == [80, 16]
    assert ask("machine.this_machine().gpus[0].name", "garbled") == "NVIDIA GPU"
    assert ask("[gpus.busy_gpus(3), nvml.driver_version()]", "garbled") == [[], None]


def test_no_error_of_the_binding_gets_out(monkeypatch):
    monkeypatch.setattr(nvml.pynvml, "nvmlInit", lambda: 1 / 0)
    assert (gpus.busy_gpus(1), nvml.driver_version()) == ([], None)
    assert nvml.ask(lambda: 1 / 0) is None
    assert nvml.ask(lambda: b"Card") == "Card"


def test_the_machine_is_described_without_torch(ask):
    assert ask("machine.this_machine().id").startswith("3x-card-")
    assert ask("machine.this_software().versions['driver']") == "580.1"
    assert ask("'torch' in sys.modules") is False


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="there is a driver")
def test_no_library_means_no_gpus():
    assert (gpus.visible_gpus(), gpus.busy_gpus(1), nvml.driver_version()) == ((), [], None)
