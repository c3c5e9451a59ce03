"""Trains on random clips from a folder of .mp4 files. It knows nothing of ddp-bench.

ddp-bench run --tune --decoded-cache 2GB -- python examples/video_job.py FOLDER
"""

import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset
from torchcodec.decoders import VideoDecoder

FRAMES = 16


class Clips(Dataset):
    def __init__(self, folder):
        self.paths = sorted(Path(folder).glob("*.mp4"))

    def __len__(self):
        return 32 * len(self.paths)

    def __getitem__(self, index):
        video = VideoDecoder(self.paths[index % len(self.paths)])
        start = int(torch.randint(len(video) - FRAMES + 1, ()))
        return video.get_frames_in_range(start, start + FRAMES).data[..., :112, :112]


if __name__ == "__main__":
    model = torch.nn.Linear(112, 1)
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(Clips(sys.argv[1]), batch_size=4, shuffle=True, num_workers=2)
    for _epoch in range(3):
        for clips in loader:
            optimizer.zero_grad()
            model(clips[:, 0] / 255).square().mean().backward()
            optimizer.step()
            time.sleep(0.01)  # stands for the time on a GPU
