"""Large datasets, many ranks and two nodes: `python -m bench.sweep.at_scale [PART...]`, 5 minutes.

Steps are emulated. Each part's figures are saved under its name.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import ddp_bench
from bench.common import results
from ddp_bench.executors.local import LocalExecutor

_ONE_CALL = """
import json, resource, sys, time
from bench.common.zoo import Costly
samples, wait, budget = int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
began = time.monotonic()
from ddp_bench import autotune
found = autotune(Costly(samples, wait=wait), batch_size=16, step_time=0.02, budget=budget)
seconds = time.monotonic() - began
own, children = (resource.getrusage(who).ru_maxrss * 1024 for who in (0, -1))
print(json.dumps({"seconds": seconds, "peak_bytes": max(own, children), **found}))
"""


def _output(*command, **env):
    how = {"env": {**os.environ, **env}, "capture_output": True, "check": True}
    return json.loads(subprocess.run(list(map(str, command)), **how).stdout)


def tuning():
    """Each call is in a fresh process, and its time includes importing ddp_bench."""
    with tempfile.TemporaryDirectory() as cache:

        def call(samples, wait=0.003, budget=60):
            arguments = "-c", _ONE_CALL, samples, wait, budget
            return _output(sys.executable, *arguments, XDG_CACHE_HOME=cache)

        return {
            "100,000 samples": call(100_000),
            "10 million samples": call(10_000_000),
            "cache hit s": median(call(10_000_000)["seconds"] for _ in range(5)),
            "seconds past the budget": {
                f"{budget} s, {16 * wait:g} s a batch": call(10**5, wait, budget)["seconds"]
                - budget
                for wait, budget in ((0.004, 1), (0.05, 3), (0.1, 5))
            },
        }


def _audit_imagenet_size(rank):
    from torch.utils.data import DataLoader, DistributedSampler

    data = range(1_281_167)
    loader = DataLoader(data, 64, sampler=DistributedSampler(data), num_workers=2)
    rank.gather(None)
    began = time.monotonic()
    found = ddp_bench.audit(loader)
    return {"seconds": time.monotonic() - began, **{f.kind: f.count for f in found.findings}}


def audit():
    with closing(LocalExecutor(8)) as job:
        return {"1,281,167 indices on 8 ranks": job.call(_audit_imagenet_size)[0]}


def buckets():
    with tempfile.TemporaryDirectory() as out:
        run = ddp_bench.sweep(
            dataset="synthetic:samples=2048,shape=4,cpu=0,length=16-512",
            gpus=[1, 4],
            sampler=["distributed", "buckets"],
            batch_size=8,
            step_time="100ms",
            num_workers=0,
            out=out,
        )
    return {
        f"{row.variant.sampler}, {row.world_size} rank(s)": {
            "samples_per_s": row.samples_per_s,
            "speedup": row.speedup,
        }
        for row in run.strategies
    }


def nodes():
    """Two torchrun agents on loopback, against two local ranks."""
    with tempfile.TemporaryDirectory() as out, socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        server.close()
        sweep = ["-m", "ddp_bench", "sweep", "--gpus=2", "--batch-size=16", "--step-time=20ms"]
        sweep += ["--dataset=synthetic:shape=64,wait=3ms", "--num-workers=0,1,2,4", "--json"]
        sweep += ["--budget=45", f"--out={Path(out)}"]
        agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
        agent += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        with subprocess.Popen([*agent, "--node-rank=1", *sweep], env=env):
            two = _output(*agent, "--node-rank=0", *sweep, GLOO_SOCKET_IFNAME="lo")
        one = _output(sys.executable, *sweep)
    return {
        f"{a['settings']['num_workers']} workers": {
            "one node": a["interval"],
            "two nodes": b["interval"],
            "ratio": b["samples_per_s"] / a["samples_per_s"],
            "overlap": max(a["interval"][0], b["interval"][0])
            <= min(a["interval"][1], b["interval"][1]),
        }
        for a, b in zip(one["trials"], two["trials"], strict=True)
    }


if __name__ == "__main__":
    for part in sys.argv[1:] or ("tuning", "audit", "buckets", "nodes"):
        figures = globals()[part]()
        print(part, json.dumps(figures, indent=1), flush=True)
        results.save(f"at-scale-{part}", {"step": "emulated", **figures})
