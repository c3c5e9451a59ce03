"""An ordinary DDP script that trains a small network on an image folder, one epoch at a request.

    torchrun --nproc-per-node 2 bench/jobs/image_folder_job.py FOLDER WORKERS SOCKET

It knows nothing of ddp_bench. For each message on the socket, rank 0 answers with the epoch's
samples a second and its losses. Each step also sleeps, to stand for the time on a GPU.
"""

import sys
import time
import warnings
from multiprocessing.connection import Client

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, transforms

EMULATED_DEVICE_S = 0.08


def main(folder, workers, address):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    dataset = datasets.ImageFolder(folder, transforms.Compose([*steps, transforms.ToTensor()]))
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, 16, sampler=sampler, num_workers=int(workers))
    layers = nn.MaxPool2d(1, 28), nn.Flatten(), nn.Linear(3 * 8 * 8, len(dataset.classes))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    turns = Client(address) if dist.get_rank() == 0 else None
    while True:
        request = [turns and turns.recv()]
        dist.broadcast_object_list(request)
        if request[0] is None:
            break
        began, losses = time.perf_counter(), []
        sampler.set_epoch(request[0])
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            time.sleep(EMULATED_DEVICE_S)
            optimizer.step()
            losses.append(loss.item())
        if turns:
            turns.send((len(dataset) / (time.perf_counter() - began), losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
