"""Ordinary loaders, read with no step. It knows nothing of ddp_bench.

    python bench/jobs/faster_job.py KIND FOLDER WORKERS SOCKET

It reads one epoch for each message on the socket, and answers with its samples a second. For the
message "digest" it answers with a digest of an epoch, in which each sample has a fixed seed.
"""

import hashlib
import sys
import time
import warnings
from multiprocessing.connection import Client
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from torchvision import datasets, transforms
from torchvision.transforms import v2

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


def image_folder_v2(folder, **settings):
    transform = v2.Compose(
        [
            v2.ToImage(),
            v2.RandomResizedCrop(224, antialias=True),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    return DataLoader(datasets.ImageFolder(folder / "images", transform), BATCH, True, **settings)


class Clips(Dataset):
    """Eight random clips of 16 frames from each video, with a random crop."""

    def __init__(self, folder):
        from torchcodec.decoders import VideoDecoder

        self.paths, self.decoder = sorted(folder.glob("*.mp4")) * 8, VideoDecoder

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        video = self.decoder(self.paths[index])
        start = int(torch.randint(len(video) - 15, ()))
        return v2.RandomCrop(224)(video.get_frames_in_range(start, start + 16).data), index


class Speech(Dataset):
    """A random four seconds of each recording."""

    def __init__(self, folder, read):
        self.paths, self.read = sorted(folder.glob("*.flac")), read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        samples = self.read(self.paths[index])
        start = int(torch.randint(len(samples) - 64_000, ()))
        return samples[start : start + 64_000], index


def by_soundfile(folder, **settings):
    import soundfile

    def read(path):
        return torch.from_numpy(soundfile.read(path, dtype="float32")[0])

    return DataLoader(Speech(folder, read), BATCH, True, **settings)


def by_torchcodec(folder, **settings):
    from torchcodec.decoders import AudioDecoder

    def read(path):
        return AudioDecoder(path).get_all_samples().data[0]

    return DataLoader(Speech(folder, read), BATCH, True, **settings)


class LargeStream(IterableDataset):
    def __iter__(self):
        return iter([(torch.ones(3, 224, 224),)] * 2048)


class Seeded(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return min(256, len(self.dataset))

    def __getitem__(self, index):
        torch.manual_seed(index)
        return self.dataset[index]


def digest_of(loader):
    if isinstance(loader.dataset, Speech | Clips | datasets.ImageFolder):
        digest = hashlib.sha256()
        for batch, _ in DataLoader(Seeded(loader.dataset), 8, num_workers=loader.num_workers):
            digest.update(batch.numpy().tobytes())
        return digest.hexdigest()
    return None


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


def tensor_pipeline(folder, **settings):
    """Our own rewritten pipeline, which changes the pixels. Only this imports ddp_bench."""
    from ddp_bench.trials.datasets.pipelines import tensor

    data = datasets.ImageFolder(folder / "images", tensor.transform, loader=tensor.load)
    return DataLoader(data, BATCH, True, **settings)


KINDS = {
    "ImageFolder": image_folder,
    "ImageFolder v2": image_folder_v2,
    "H.264 clips": lambda folder, **settings: DataLoader(Clips(folder), 8, True, **settings),
    "FLAC by soundfile": by_soundfile,
    "FLAC by TorchCodec": by_torchcodec,
    "stream of large tensors": lambda folder, **settings: DataLoader(LargeStream(), 64, **settings),
    "timm": timm_loader,
    "datasets": hugging_face,
    "WebDataset": web_dataset,
    "OpenCV": opencv,
    "large tensors": large_tensors,
    "small batches": small_batches,
    "tensor": tensor_pipeline,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    kind, folder, workers, address = sys.argv[1:]
    kind, _, variant = kind.partition(", ")
    persistent = workers != "0" and variant != "workers restart"
    loader = KINDS[kind](Path(folder), num_workers=int(workers), persistent_workers=persistent)
    with Client(address) as turns:
        while message := turns.recv():
            if message == "digest":
                turns.send(digest_of(loader) if isinstance(loader, DataLoader) else None)
                continue
            began, samples = time.perf_counter(), 0
            for batch in loader:
                samples += len(batch["pixels"] if isinstance(batch, dict) else batch[0])
            turns.send(samples / (time.perf_counter() - began))
