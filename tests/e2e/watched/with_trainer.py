"""Hugging Face's Trainer with accumulation and evaluation, then a loop of Accelerate's."""

import time

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        time.sleep(0.005)
        return {"loss": (super().forward(x) - labels).square().mean()}


def rows(count):
    return [{"x": torch.rand(4), "labels": torch.rand(1)} for _ in range(count)]


arguments = TrainingArguments(
    "trainer",
    use_cpu=True,
    num_train_epochs=2,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=4,
    eval_strategy="steps",
    eval_steps=3,
    save_strategy="no",
    report_to=[],
)
Trainer(Model(4, 1), arguments, train_dataset=rows(96), eval_dataset=rows(24)).train()  # trainer

model = Model(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(rows(40), batch_size=4, shuffle=True)  # prepared
model, optimizer, loader = Accelerator(cpu=True).prepare(model, optimizer, loader)
for batch in loader:
    model(**batch)["loss"].backward()
    optimizer.step()
