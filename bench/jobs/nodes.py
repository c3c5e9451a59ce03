"""One answer from several nodes: `python -m bench.jobs.nodes`, 3 minutes.

A job whose second rank has slow storage runs under two torchrun agents, and under `srun` and
`mpirun` where they work. Then rank 0 gathers the notes of 1,024 ranks from a store that it serves.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from bench.common import results
from bench.common.ports import free_port
from ddp_bench.base.process.injection import command_environment
from ddp_bench.job.collector.collector import JobCollector
from ddp_bench.job.in_rank import messages, relay
from ddp_bench.job.in_rank.mailbox import Mailbox
from ddp_bench.results.store.runs import load_run, runs_in

SCRIPT = Path(__file__).parents[2] / "tests/e2e/watched/nodes.py"
RUN = [sys.executable, "-m", "ddp_bench", "run", "--"]
RANKS, GATHERING_S = 1024, 60


def launchers():
    job = [SCRIPT, "120"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    yield "torchrun", [[*RUN, *torchrun, f"--node-rank={node}", *job] for node in (0, 1)]
    for name, *flags in ("srun", "--ntasks=2"), ("mpirun", "-np", "2", "--oversubscribe"):
        if shutil.which(name):
            yield name, [[name, *flags, *RUN, sys.executable, *job]]


def answer(commands):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        how = {"cwd": folder, "env": os.environ | env, "stdout": subprocess.PIPE}
        started = [subprocess.Popen(command, **how) for command in commands]
        own = float(b"".join(process.communicate()[0] for process in started).split()[-1])
        runs = [load_run(path) for path in runs_in(Path(folder, "results"))]
    (whole,) = (run for run in runs if run.recommendations)
    (trial,) = whole.trials
    return {
        "error in samples/s": trial.samples_per_s / own - 1,
        "waits": trial.data_wait_by_rank,
        "slow rank": trial.straggler_rank,
        "finding": whole.diagnoses[0].findings[0],
        "stored parts": len(runs) - 1,
    }


def a_real_ranks_messages():
    """The facts and periods of the slow rank's loader, from a short run of its own."""
    with tempfile.TemporaryDirectory() as folder:
        env = command_environment("watch", Path(folder)) | {"DDP_BENCH_PID": str(os.getpid())}
        env |= {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
        env |= {"MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([sys.executable, SCRIPT, "100"], env=env, check=True, capture_output=True)
        return [message.content for message in messages.receive(Path(folder))]


def relay_of(store, rank, folder):
    box = Mailbox(lambda: store)
    box.rank, box.world_size = rank, RANKS
    return box, relay.Relay(box, folder, lambda: None)


def post_for_all(port, facts, periods):
    """Stands for the other ranks: each makes the requests of a real one, and as often."""
    store, notes = dist.TCPStore("127.0.0.1", port), []
    for rank in range(1, RANKS):
        place = replace(facts.spec.place, host=f"host{rank // 8}", node=rank // 8)
        own = replace(facts, rank=rank, world_size=RANKS, spec=replace(facts.spec, place=place))
        _, sums = relay_of(store, rank, Path(place.host))
        for period in periods:
            sums.add("train.py:1", own, period)
        notes.append(messages.RankNote.from_bytes(sums.letter(is_last=True)))
    store.set("posted", str(len(notes[-1].to_bytes())))
    for turn in itertools.count():
        for rank, note in enumerate(notes, 1):
            term = store.get("ddp_bench/run")[:8]
            renewed = note._replace(at_epoch_end=bool(turn % 2))
            store.set(f"ddp_bench/run/{rank}", term + renewed.to_bytes())
            time.sleep(sums.pause_s() / RANKS)


def gathering():
    """The CPU time of all of rank 0's threads, the store's server among them."""
    facts, *periods = a_real_ranks_messages()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    spawn = multiprocessing.get_context("spawn")
    (others := spawn.Process(target=post_for_all, args=(store.port, facts, periods))).start()
    try:
        note_bytes = int(store.get("posted"))
        with tempfile.TemporaryDirectory() as name:
            folder, began_s = Path(name), time.process_time()
            box, gatherer = relay_of(store, 0, folder)
            box.subscribe(gatherer)
            time.sleep(GATHERING_S)
            share = (time.process_time() - began_s) / GATHERING_S
            box.close_at_exit()
            for content in (replace(facts, world_size=RANKS), *periods):
                messages.send(folder, "train.py:1", content)
            collector, began_s = JobCollector(folder, time.monotonic()), time.process_time()
            collector.poll()
            collector.assess(final=True)
            report_s = time.process_time() - began_s
            heard = RANKS - len(collector.others.unseen(RANKS))
    finally:
        others.kill()
    return {
        "ranks heard": heard,
        "bytes in a note": note_bytes,
        "share of rank 0's time": share,
        "keys in the store": store.num_keys(),
        "seconds for run to read and diagnose them": report_s,
    }


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    results.compile_package()
    figures = {name: answer(commands) for name, commands in launchers()}
    figures["1,024 simulated ranks"] = gathering()
    print(json.dumps(figures, indent=1))
    results.save("nodes", figures)
