"""Retuning under torchrun, and under the frameworks that rebuild loaders."""

import ast
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from ddp_bench import adaptive

pytestmark = pytest.mark.slow


def test_run_tune_changes_every_rank_and_gives_them_one_cache(tmp_path):
    command = ["-m", "ddp_bench", "run", "--tune", "--min-workers", "2", "--decoded-cache", "8MB"]
    command += ["--out", tmp_path, "--", sys.executable]
    command += ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", "2", Path(__file__).with_name("adaptive_job.py"), tmp_path]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *command], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0 and "stopped watching" not in done.stderr, done.stderr
    for rank in (0, 1):
        seen = json.loads((tmp_path / f"{rank}.json").read_text())
        assert seen["in_order"] and seen["pids"] > 2, done.stderr
    lines = [line for line in done.stderr.splitlines() if ": now num_workers" in line]
    assert lines and lines[0] not in lines[1:2]
    (stored,) = tmp_path.glob("*/*/")
    report = [sys.executable, "-m", "ddp_bench", "report", stored, "--json"]
    run = json.loads(subprocess.run(report, capture_output=True, check=True).stdout)
    assert max(trial["settings"]["num_workers"] for trial in run["trials"]) > 2
    assert run["recommendations"][0]["settings"]["num_workers"] > 2
    cache = run["decoded_cache"]  # a rank makes 80 of the reads
    assert cache["images"] < 10 and cache["hits"] > 80


class Slow(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.04)
        return {"index": torch.tensor(index), "pid": torch.tensor(os.getpid())}


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, index, pid):
        self.seen.append((index.item(), pid.item()))
        time.sleep(0.005)
        return {"loss": self.weight.sum()}


def with_lightning(model, folder):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def train_dataloader(self):
            self.loader = adaptive(
                DataLoader(Slow(), shuffle=True, num_workers=2, collate_fn=self.collate)
            )
            return self.loader

        def collate(self, samples):  # a method, through which the whole job can be reached
            return torch.utils.data.default_collate(samples)

        def training_step(self, batch, _):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    # With this flag, it builds the loader again around another sampler.
    lightning.Trainer(accelerator="cpu", max_epochs=1, overfit_batches=1.0, **quiet).fit(
        module := Module()
    )
    assert module.trainer.train_dataloader is not module.loader
    return module.loader


def with_accelerate(model, folder):
    loader = adaptive(DataLoader(Slow(), num_workers=2))
    for batch in pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(loader):
        model(**batch)
    return loader


def with_trainer(model, folder):
    transformers, loaders = pytest.importorskip("transformers"), []

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            loaders.append(adaptive(super().get_train_dataloader()))
            return loaders[0]

    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    sizes["dataloader_num_workers"] = 2
    arguments = transformers.TrainingArguments(folder, num_train_epochs=1, **sizes, **quiet)
    Trainer(model, arguments, train_dataset=Slow()).train()
    return loaders[0]


@pytest.mark.parametrize("train", [with_lightning, with_accelerate, with_trainer])
def test_a_framework_trains_on_the_tuned_loader(train, tmp_path, forks):
    loader = train(model := Model(), tmp_path)
    indices, pids = zip(*model.seen, strict=True)
    assert sorted(indices) == list(range(64))
    assert len(set(pids)) > 2 and loader.tuning_report.changes, loader.tuning_report


def run_tune(script, tmp_path, *arguments):
    """The script's last line of output, as JSON, and the log."""
    run = [sys.executable, "-m", "ddp_bench", "run", "--tune", "--out", tmp_path, "--"]
    command = [*run, sys.executable, Path(__file__).with_name(script), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0 and "stopped watching" not in done.stderr, done.stderr
    return json.loads(done.stdout), done.stderr


def test_unusual_scripts_work_as_they_do_alone(tmp_path):
    seen, log = run_tune("unusual_job.py", tmp_path)
    assert seen["endless"] == {"in_order": True, "drawn_ahead": [4], "left_running": 0}
    assert "now num_workers=4, prefetch_factor=1" in log
    assert seen["threads"] == [10] * 3 and seen["scripted"]
    assert seen["descriptors for 300 loaders"] < 5  # the process's own, and none for a loader


def test_min_workers_builds_loaders_as_if_the_script_had_said_so(tmp_path):
    (tmp_path / "train.py").write_text(
        """import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
class Stream(IterableDataset):
    def __iter__(self): return iter(range(9))
loaders = [DataLoader(range(9)), DataLoader(range(9), num_workers=3), StatefulDataLoader(range(9))]
loaders.append(DataLoader(Stream()))
print([(loader.num_workers, loader.prefetch_factor, len(list(loader))) for loader in loaders])
names = *vars(DataLoader), *vars(loaders[0])
print([name for name in names if "ddp" in name or name == "dataset"])
"""
    )

    def built(*flags):
        command = [sys.executable, "-m", "ddp_bench", "run", "--min-workers", "2", *flags]
        done = subprocess.run(
            [*command, "--", sys.executable, "train.py"],
            capture_output=True,
            text=True,
            cwd=tmp_path,
        )
        settings, names = map(ast.literal_eval, done.stdout.splitlines())
        assert names == ["dataset"]  # the loader's own
        return settings, done.stderr

    assert built()[0] == [(2, 2, 9), (3, 2, 9), (0, None, 9), (0, None, 9)]
    assert built("--loader", "train.py:7")[0] == [(0, None, 9), (3, 2, 9), (0, None, 9), (2, 2, 18)]
    assert "built no loader at train.py:99" in " ".join(built("--loader", "train.py:99")[1].split())


def test_steps_does_not_hide_a_failed_exit(tmp_path):
    script = (
        "import os, torch\ntry: list(torch.utils.data.DataLoader(range(99)))\nfinally: os._exit(7)"
    )
    command = [sys.executable, "-m", "ddp_bench", "run", "--steps", "5", "--", sys.executable, "-c"]
    assert subprocess.run([*command, script], cwd=tmp_path, capture_output=True).returncode == 7
