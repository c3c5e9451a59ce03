"""Lightning, Accelerate and the Trainer on the ranks of one job."""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

import lightning
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from transformers import Trainer, TrainingArguments

from ddp_bench.analysis.search import space
from ddp_bench.integrations import tune_for_accelerate, tune_for_lightning, tune_trainer
from ddp_bench.trials.engine import autotuning

space._FEW_WORKERS = 2  # forking many takes most of the time
multiprocessing.set_start_method("fork")  # it has no __main__ guard, which Python 3.14 would need
folder, seen = Path(sys.argv[1]), {}


class Waiting(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.015)
        return {"x": torch.tensor([float(index)])}


class Rows(IterableDataset):
    def __init__(self, rows, sharded):
        self.rows, self.sharded = rows, sharded

    def __iter__(self):
        info = get_worker_info() if self.sharded else None
        for row in range(self.rows)[info.id :: info.num_workers] if info else range(self.rows):
            yield Waiting()[row]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.samples = torch.nn.Linear(1, 1), []

    def forward(self, x):
        self.samples += x.flatten().int().tolist()
        return {"loss": self.layer(x).mean()}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        self.loader = tune_for_lightning(DataLoader(Waiting(), 4), self.trainer, step_time=0.01)
        return self.loader


def note(name, report, loader, samples):
    seen[name] = {
        "picked": report.recommendations[0].settings.num_workers,
        "used": loader.num_workers,
        "epoch": report.trials[0].observations[0].epoch_samples,
        "samples": samples,
    }


module, data = Module(), Data()
fitter = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True
)
fitter.fit(module, data)
note("lightning", data.loader.tuning_report, fitter.train_dataloader, module.samples)

module = Module()
arguments = TrainingArguments(
    str(folder / "trainer"),
    per_device_train_batch_size=4,
    num_train_epochs=1,
    use_cpu=True,
    save_strategy="no",
    report_to=[],
)
trainer = Trainer(module, arguments, train_dataset=Waiting())
found = tune_trainer(trainer, step_time=0.01)
trainer.train()
note("trainer", found.report, trainer.get_train_dataloader(), module.samples)

accelerator = Accelerator(cpu=True)
loader = tune_for_accelerate(DataLoader(Waiting(), 4, shuffle=True), accelerator, step_time=0.01)
prepared = accelerator.prepare(loader)
note(
    "accelerate", loader.tuning_report, prepared, [int(x) for batch in prepared for x in batch["x"]]
)

stream = DataLoader(Rows(10**6, sharded=True), 4)
layer = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))


def step(batch):
    layer(batch["x"]).sum().backward()
    time.sleep(0.03)


tune_for_accelerate(stream, accelerator, step=step, restore=layer)
seen["single reader"] = stream.tuning_report.recommendations[0].model_dump()

arguments.gradient_accumulation_steps = 4
arguments.dataloader_num_workers, arguments.dataloader_prefetch_factor = 0, None
arguments.dataloader_persistent_workers = False
evaluation = {"map": Waiting(), "stream": Rows(40, sharded=False)}
trainer = Trainer(Module(), arguments, train_dataset=Waiting(), eval_dataset=evaluation)
with patch.object(autotuning, "measure_and_pick", wraps=autotuning.measure_and_pick) as engine:
    found = tune_trainer(trainer, step_time=0.01)
seen["window"] = engine.call_args.args[0].fetch_batches
seen["evaluation"] = [found["num_workers"], [warning.kind for warning in found.report.warnings]]

(folder / f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
accelerator.wait_for_everyone()
