"""Ordinary loaders, read with no step. It knows nothing of ddp_bench.

    python bench/jobs/faster_job.py KIND FOLDER WORKERS SOCKET

It reads one epoch for each message on the socket, and answers with its samples a second.
"""

import sys
import time
import warnings
from multiprocessing.connection import Client
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, transforms

BATCH = 32
STANDARD = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def image_folder(folder, **settings):
    return DataLoader(datasets.ImageFolder(folder / "images", STANDARD), BATCH, True, **settings)


def timm_loader(folder, num_workers, persistent_workers):
    from timm.data import create_dataset, create_loader

    data = create_dataset("", root=str(folder / "images"))
    settings = {"num_workers": num_workers, "persistent_workers": persistent_workers}
    return create_loader(data, 224, BATCH, is_training=True, use_prefetcher=False, **settings)


def hugging_face(folder, **settings):
    import datasets as hub

    def prepare(rows):
        return {"pixels": [STANDARD(image.convert("RGB")) for image in rows["image"]]}

    hub.logging.set_verbosity_error()
    table = hub.load_from_disk(str(folder / "table")).with_transform(prepare)
    return DataLoader(table, BATCH, True, **settings)


def web_dataset(folder, **settings):
    import webdataset

    shards = sorted(map(str, folder.glob("shard-*.tar")))
    data = webdataset.WebDataset(shards, shardshuffle=4).decode("pil").to_tuple("jpg", "cls")
    return webdataset.WebLoader(data.map_tuple(STANDARD, int), batch_size=BATCH, **settings)


class OpenCv(datasets.ImageFolder):
    def __getitem__(self, index):
        import cv2

        cv2.setNumThreads(0)
        path, label = self.samples[index]
        return torch.from_numpy(cv2.resize(cv2.imread(path), (224, 224))), label


def opencv(folder, **settings):
    import cv2  # noqa: F401

    return DataLoader(OpenCv(folder / "images"), BATCH, True, **settings)


def large_tensors(folder, **settings):
    data = TensorDataset(torch.ones(256, 3, 224, 224))
    sampler = torch.utils.data.RandomSampler(data, num_samples=4096)
    return DataLoader(data, 64, sampler=sampler, **settings)


def small_batches(folder, **settings):
    data = TensorDataset(torch.ones(40_000, 32), torch.from_numpy(np.arange(40_000)))
    return DataLoader(data, 64, True, **settings)


def rewritten(name, folder, **settings):
    """Our own pipelines, which change the pixels. Only these import ddp_bench."""
    from ddp_bench.trials.datasets.pipelines import spdl_threads, tensor

    data = datasets.ImageFolder(folder / "images", tensor.transform, loader=tensor.load)
    if name == "tensor":
        return DataLoader(data, BATCH, True, **settings)

    class Epochs:
        def __iter__(self):
            order = torch.randperm(len(data)).view(-1, BATCH).tolist()
            return iter(spdl_threads.batches(data, order, settings["num_workers"], 2, False))

    return Epochs()


KINDS = {
    "ImageFolder": image_folder,
    "timm": timm_loader,
    "datasets": hugging_face,
    "WebDataset": web_dataset,
    "OpenCV": opencv,
    "large tensors": large_tensors,
    "small batches": small_batches,
    "tensor": lambda *args, **settings: rewritten("tensor", *args, **settings),
    "SPDL": lambda *args, **settings: rewritten("spdl", *args, **settings),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    kind, folder, workers, address = sys.argv[1:]
    loader = KINDS[kind](Path(folder), num_workers=int(workers), persistent_workers=workers != "0")
    with Client(address) as turns:
        while turns.recv():
            began, samples = time.perf_counter(), 0
            for batch in loader:
                samples += len(batch["pixels"] if isinstance(batch, dict) else batch[0])
            turns.send(samples / (time.perf_counter() - began))
