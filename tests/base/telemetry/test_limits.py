import os

import psutil
import pytest

from ddp_bench.base.telemetry import cgroups, limits
from ddp_bench.base.telemetry.machine import this_software

MIB = 2**20
V2 = "30 1 0:1 / {0}/fs rw shared:4 - cgroup2 cgroup2 rw"
V1 = """30 1 0:1 /docker/a {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct
31 1 0:2 / {0}/memory rw - cgroup cgroup rw,memory
32 1 0:3 / {0}/fs rw - cgroup2 cgroup2 rw"""


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Writes the /proc and /sys files of a 64-core node."""
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(cgroups, "PROC_SELF", tmp_path)
    cgroups.folders.cache_clear()

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text).format(tmp_path) + "\n")

    yield write
    cgroups.folders.cache_clear()


def test_without_limits_the_node_is_ours(node):
    assert limits.usable_cores() == 64
    assert limits.memory_limit() == psutil.virtual_memory().total


def test_v2_takes_the_least_over_the_ancestors(node):
    node(
        {
            "cgroup": "0::/pod/job",
            "mountinfo": V2,
            "fs/pod/cpu.max": "250000 100000",
            "fs/pod/job/cpu.max": "max 100000",
            "fs/pod/memory.max": 200 * MIB,
            "fs/pod/memory.current": 190 * MIB,
            "fs/pod/memory.stat": f"active_file {10 * MIB}\ninactive_file {30 * MIB}\nshmem {MIB}",
            "fs/pod/job/memory.max": 100 * MIB,
            "fs/pod/job/memory.current": 20 * MIB,
        }
    )
    assert limits.usable_cores() == 2.5
    assert limits.memory_limit() == 100 * MIB
    assert limits.memory_available() == 50 * MIB


@pytest.mark.parametrize(
    ("high", "most"), [(100 * MIB, "max"), (100 * MIB, 200 * MIB), ("max", 100 * MIB)]
)
def test_v2_throttling_is_a_limit_too(node, high, most):
    files = {"memory.high": high, "memory.max": most, "memory.current": 30 * MIB}
    node({"cgroup": "0::/job", "mountinfo": V2} | {f"fs/job/{n}": v for n, v in files.items()})
    assert (limits.memory_limit(), limits.memory_available()) == (100 * MIB, 70 * MIB)


def test_v1_in_a_container_that_mounts_only_its_own_group(node):
    node(
        {
            "cgroup": "4:memory:/job\n2:cpu,cpuacct:/docker/a\n0::/",
            "mountinfo": V1,
            "cpu/cpu.cfs_quota_us": 50000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/job/memory.limit_in_bytes": 100 * MIB,
            "memory/job/memory.usage_in_bytes": 100 * MIB,
            "memory/job/memory.stat": f"inactive_file {MIB}\ntotal_inactive_file {60 * MIB}",
        }
    )
    assert limits.usable_cores() == 0.5
    assert limits.memory_limit() == 100 * MIB
    assert limits.memory_available() == 60 * MIB


@pytest.mark.parametrize(
    ("slurm", "cores", "mib"),
    [
        ({"CPUS_PER_TASK": "6", "MEM_PER_CPU": "10"}, 6, 60),
        ({"CPUS_ON_NODE": "48", "CPUS_PER_TASK": "6", "TASKS_PER_NODE": "4(x2)"}, 24, None),
        ({"CPUS_ON_NODE": "12", "MEM_PER_NODE": "100"}, 12, 100),
        ({"CPUS_ON_NODE": "128", "MEM_PER_NODE": "0"}, 64, None),
    ],
)
def test_slurm_allocations(node, monkeypatch, slurm, cores, mib):
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert limits.usable_cores() == cores
    assert limits.memory_limit() == (mib * MIB if mib else psutil.virtual_memory().total)


def test_real_affinity_binds():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert 0 < limits.usable_cores() <= 1
    finally:
        os.sched_setaffinity(0, before)


def test_shared_memory_is_that_of_dev_shm():
    mount = os.statvfs("/dev/shm")
    assert 0 < limits.shm_available() <= limits.shm_size() == mount.f_blocks * mount.f_frsize


def test_only_known_and_harmless_settings_are_stored(monkeypatch):
    kept = {
        "NCCL_ALGO": "Ring",
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "CUDA_VISIBLE_DEVICES": "1,0",
        "PYTORCH_CUDA_ALLOC_CONF": "garbage_collection_threshold:0.6,max_split_size_mb:128",
    }
    dropped = {
        "HF_TOKEN": "x",
        "MASTER_ADDR": "node1",
        "NCCL_API_TOKEN": "x",
        "NCCL_COMM_ID": "node1:1234",
        "NCCL_HOSTID": "node1",
        "NCCL_SOCKET_IFNAME": "eth0",
        "NCCL_DEBUG_FILE": "log",
        "NCCL_NET_PLUGIN": "/home/me/plugin",
        "NCCL_OTHER": "192.0.2.1",
    }
    for name, value in (kept | dropped).items():
        monkeypatch.setenv(name, value)
    software = this_software()
    assert kept.items() <= software.environment.items()
    assert not dropped.keys() & software.environment.keys()
    assert {"python", "torch", "torchvision", "kernel"} <= software.versions.keys()
