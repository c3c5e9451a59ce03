"""Jobs that another launcher has started."""

import contextlib
import json
import re
import subprocess
import sys
from functools import partial

import pytest

from bench.common.ports import free_port
from tests.e2e import running
from tests.e2e.running import FAULTS, PROGRAM, ROOT, by_workers, finish, start

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_observation_each")]
torchrun = partial(running.torchrun, fork=True)

FLAGS = "--batch-size", 4, "--step-time", "1ms", "--json"


def test_two_nodes_with_no_shared_folder_survive_an_error_and_a_hang(tmp_path):
    port, agents = free_port(), []
    sweep = "-m", "ddp_bench", "sweep", "--dataset", f"{FAULTS}:faulty", "--timeout", 4
    for node in range(2):
        (folder := tmp_path / str(node)).mkdir()
        flags = *FLAGS, "--gpus", "1,2", "--num-workers", "2,4,6"
        agents.append(
            torchrun(*sweep, *flags, ranks=1, nodes=2, node=node, port=port, cwd=folder, fork=True)
        )
    first, second = (finish(agent)[0] for agent in agents)
    run = json.loads(first)
    assert not second
    assert not list((tmp_path / "1").iterdir())
    assert len(run["nodes"]) == 2
    assert run["slowest_node"] in (0, 1)
    assert run["replicas_agree"]
    for ranks in (1, 2):
        trials = by_workers({"trials": [t for t in run["trials"] if t["world_size"] == ranks]})
        assert trials[2]["reason"] == f"rank {ranks - 1}: OSError: the disk is gone"
        assert f"rank {ranks - 1} is stuck loading" in trials[4]["reason"]
        assert trials[6]["status"] == "ok"


def test_a_restart_carries_on_past_the_trial_that_killed_a_rank(tmp_path):
    sweep = "-m", "ddp_bench", "sweep", "--dataset", f"{FAULTS}:faulty", "--gpus", 2, *FLAGS
    job = torchrun("--max-restarts", 1, *sweep, "--num-workers", "5,6", cwd=tmp_path)
    run = json.loads(finish(job)[0])
    trials = by_workers(run)
    assert [trials[workers]["status"] for workers in (0, 5, 6)] == ["ok", "failed", "ok"]
    assert "restarted" in trials[5]["reason"]
    assert len(list(tmp_path.rglob("run.json"))) == 1


def test_sruns_tasks_make_one_job_which_survives_a_datasets_network_error(tmp_path):
    step = {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "MASTER_PORT": free_port()}
    command = *PROGRAM, "sweep", "--dataset", f"{FAULTS}:disconnected", "--gpus", 2, *FLAGS
    tasks = [
        start(*command, "--num-workers", "1,2", cwd=tmp_path, fork=True, **step, **task)
        for task in ({"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(2))
    ]
    first, second = (finish(task)[0] for task in tasks)
    trials = by_workers(json.loads(first))
    assert not second and len(list(tmp_path.rglob("run.json"))) == 1
    assert (trials[1]["status"], trials[1]["world_size"]) == ("ok", 2)
    assert "ConnectionResetError" in trials[2]["reason"]


@pytest.fixture
def namespaces():
    """The commands that enter two private networks, which are joined only to each other."""
    hold = "sh", "-c", "echo; read line"
    with contextlib.ExitStack() as stack:

        def create(*command):
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            holder = stack.enter_context(subprocess.Popen([*command, *hold], **pipes))
            if not holder.stdout.readline():
                pytest.skip("this needs user and network namespaces")
            return holder.pid, ["nsenter", f"-t{holder.pid}", "-U", "-n", "--preserve-credentials"]

        _, first = create("unshare", "--map-root-user", "--net")
        pid, second = create(*first, "unshare", "--net")
        cable = f"ip link add name link type veth peer name link netns {pid}"
        if subprocess.run([*first, *cable.split()], capture_output=True).returncode:
            pytest.skip("this needs the ip command and veth")
        for number, enter in enumerate((first, second), 1):
            up = "ip link set dev lo up && ip link set dev link up"
            address = f"ip address add 192.0.2.{number}/24 dev link"
            subprocess.run([*enter, "sh", "-c", f"{address} && {up}"], check=True)
        yield first, second


def test_two_nodes_whose_gloo_would_bind_to_loopback(namespaces, tmp_path):
    agents = []
    for node, enter in enumerate(namespaces):
        flags = "--nnodes", 2, "--node-rank", node, "--master-addr", "192.0.2.1"
        launch = "env", "-u", "GLOO_SOCKET_IFNAME", sys.executable, "-m", "torch.distributed.run"
        agents.append(start(*enter, *launch, *flags, "-m", "tests.e2e.two_nodes_job", cwd=tmp_path))
    first, second = (json.loads(finish(agent)[0].splitlines()[-1]) for agent in agents)
    assert (first["sweep"], second["sweep"]) == (["ok"], None)
    assert first["autotune"] == second["autotune"]
    assert first["audit"] == second["audit"] == ["padding"]


def test_the_example_repeats_itself_and_resumes(tmp_path):
    def train(epochs, name):
        script = ROOT / "scripts" / "train_example.py"
        out, _ = finish(
            torchrun(script, "--epochs", epochs, "--checkpoint", tmp_path / name, fork=True)
        )
        return re.findall(r"epoch \d: loss (\S+), accuracy (\S+) of 501", out)

    whole = train(2, "whole.pt")
    assert train(1, "halves.pt") + train(2, "halves.pt") == whole
    assert float(whole[1][0]) < float(whole[0][0])
