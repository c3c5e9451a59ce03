"""Three training jobs in plain PyTorch, with epochs so long that their start does not count."""

import io
import os
from dataclasses import dataclass

import numpy as np
import torch
import torchvision
from PIL import Image
from torch.nn.parallel import DistributedDataParallel
from torchvision import transforms

REHEARSAL = bool(os.environ.get("GPU_CHECK_REHEARSAL"))  # on a CPU: tiny, to show that it runs
SAMPLES = 2_000_000


class Images(torch.utils.data.Dataset):
    """A few JPEG files in memory, through the usual training transform."""

    def __init__(self, size, side):
        coarse = np.random.default_rng(0).integers(256, size=(16, size[1] // 2, size[0] // 2, 3))
        self.files = [io.BytesIO() for _ in coarse]
        for pixels, file in zip(coarse.astype(np.uint8), self.files, strict=True):
            Image.fromarray(pixels).resize(size).save(file, "JPEG", quality=85)
        crop = transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip()
        floats = transforms.ToTensor(), transforms.Normalize([0.45] * 3, [0.23] * 3)
        self.transform = transforms.Compose([*crop, *floats])

    def __len__(self):
        return 20_000 if REHEARSAL else SAMPLES

    def __getitem__(self, index):
        file = io.BytesIO(self.files[index % len(self.files)].getvalue())
        return self.transform(Image.open(file).convert("RGB")), index % 10


class Rows(torch.utils.data.Dataset):
    """A table of numbers."""

    def __init__(self):
        self.rows = torch.randn(4096, 256)

    def __len__(self):
        return 10 * SAMPLES

    def __getitem__(self, index):
        return self.rows[index % len(self.rows)], index % 10


def photos():
    return Images((500, 375), 32 if REHEARSAL else 224)


@dataclass(frozen=True)
class Job:
    dataset: object
    model: str
    batch_size: int


JOBS = {
    "photos": Job(photos, *(("squeezenet1_1", 4) if REHEARSAL else ("resnet50", 128))),
    "cifar": Job(lambda: Images((32, 32), 32), "resnet18", 128),
    "table": Job(Rows, "mlp", 256),
}


def training_step(name, device):
    """Returns `step(batch)`, and what it changes."""
    on_gpu = device.type == "cuda"
    if name == "mlp":
        model, layout = torchvision.ops.MLP(256, [1024, 1024, 10]), torch.contiguous_format
    else:
        layout = torch.channels_last if on_gpu else torch.contiguous_format
        model = torchvision.models.get_model(name).to(memory_format=layout)
    model = DistributedDataParallel(model.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    fp16 = on_gpu and torch.cuda.get_device_capability(device) < (8, 0)
    scaler = torch.amp.GradScaler(device.type, enabled=fp16)

    def step(batch):
        inputs, labels = (part.to(device, non_blocking=True) for part in batch)
        with torch.autocast(device.type, torch.float16 if fp16 else torch.bfloat16, on_gpu):
            outputs = model(inputs.contiguous(memory_format=layout))
            loss = torch.nn.functional.cross_entropy(outputs, labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step, [model, optimizer, scaler]
