"""Jobs on token sequences that count their own tokens. They know nothing of ddp_bench.

    python bench/jobs/token_job.py trainer|packed [ARGUMENT=VALUE]

The argument, if any, goes into the TrainingArguments. The last line printed is the job's own count.
"""

import ast
import json
import sys
import tempfile
import time

import numpy as np
import torch
from torch.utils.data import DataLoader

ROWS, BATCH = 2400, 16
DRAW = np.random.default_rng(0)
COUNTED = []  # for each step: when it began, its tokens and its positions


def trainer(arguments):
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    class Counting(BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels):
            COUNTED.append((time.monotonic(), int(attention_mask.sum()), input_ids.numel()))
            return super().forward(input_ids, attention_mask, labels=labels)

    def collate(rows):
        ids = [torch.tensor(row["input_ids"]) for row in rows]
        padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
        labels = torch.zeros(len(rows), dtype=torch.long)
        return {"input_ids": padded, "attention_mask": (padded > 0).long(), "labels": labels}

    lengths = np.clip(DRAW.lognormal(3.3, 0.9, ROWS), 4, 256).astype(int)
    rows = [{"input_ids": DRAW.integers(1, 500, length).tolist()} for length in lengths]
    config = BertConfig(
        vocab_size=500,
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=128,
    )
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder, per_device_train_batch_size=BATCH, num_train_epochs=2, **quiet, **arguments
        )
        Trainer(Counting(config), settings, collate, rows).train()


def packed(arguments):
    rows = [{"input_ids": torch.from_numpy(DRAW.integers(0, 500, 256))} for _ in range(ROWS)]
    model = torch.nn.Sequential(torch.nn.Embedding(500, 64), torch.nn.Linear(64, 500))
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in DataLoader(rows, BATCH, shuffle=True, num_workers=1):
        ids = batch["input_ids"]
        COUNTED.append((time.monotonic(), ids.numel(), ids.numel()))
        torch.nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    pairs = (word.split("=") for word in sys.argv[2:])
    {"trainer": trainer, "packed": packed}[sys.argv[1]]({k: ast.literal_eval(v) for k, v in pairs})
    times, tokens, positions = np.array(COUNTED).T
    rate = tokens[:-1].sum() / (times[-1] - times[0])
    print(json.dumps({"tokens_per_s": rate, "padding": 1 - tokens.sum() / positions.sum()}))
