"""Tunes a Hugging Face Trainer's loader before it trains:  python examples/trainer_job.py

Its texts differ in length, so `ddp-bench run -- python examples/trainer_job.py` reports padding.
"""

import tempfile
import time

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from ddp_bench.integrations import tune_trainer


class Texts(Dataset):
    """Most texts are short, and a few are long. Each read waits, as on a network drive."""

    def __len__(self):
        return 1024

    def __getitem__(self, index):
        time.sleep(0.002)
        length = 8 + 120 // (1 + index * 7 % 23)
        return {"input_ids": torch.randint(1, 100, (length,)), "labels": index % 2}


def pad(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = torch.tensor([row["labels"] for row in rows])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


if __name__ == "__main__":
    config = BertConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=16,
            num_train_epochs=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(BertForSequenceClassification(config), arguments, pad, Texts())
        tune_trainer(trainer, step_time="15ms")
        trainer.train()
    print(f"Trained with num_workers={trainer.args.dataloader_num_workers}")
