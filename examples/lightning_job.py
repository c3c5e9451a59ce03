"""Tunes a Lightning job's loader before it trains:  python examples/lightning_job.py"""

import lightning
import torch
from data import Remote
from torch.utils.data import DataLoader

from ddp_bench.integrations import tune_for_lightning


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3 * 32 * 32, 10)

    def train_dataloader(self):
        loader = DataLoader(Remote(), batch_size=64, shuffle=True)
        return tune_for_lightning(loader, self.trainer, step_time="26ms")

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(images.flatten(1)), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    trainer = lightning.Trainer(max_epochs=1, barebones=True)
    trainer.fit(Classifier())
    print(f"Trained with num_workers={trainer.train_dataloader.num_workers}")
