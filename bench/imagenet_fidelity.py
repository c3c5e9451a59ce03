"""How close `imagenet-style` is to real ImageNet, in file size and in the cost of decoding.

The real figures come from 1,000 ImageNet files, one from each class. Decode cost is relative to a
500×375 noise JPEG at Pillow's default quality, so that it carries over between machines.
Exits with 1 if the mean file size or the decode cost is more than 15% off.
"""

import argparse
import io
import json
import platform
import sys
import time
from pathlib import Path

import numpy as np
import PIL
from PIL import Image

from ddp_bench.datasets.imagenet_style import ensure_images

PERCENTILES = [1, 10, 25, 50, 75, 90, 99]
REAL_PERCENTILES = {
    "file_kb": [4, 25, 57, 107, 146, 188, 374],
    "kilopixels": [20, 98, 167, 187, 188, 250, 853],
    "bits_per_pixel": [0.8, 1.5, 2.6, 4.6, 6.3, 7.7, 10.1],
}
REAL_MEAN_FILE_KB = 110
REAL_DECODE_RATIO = 1.4
REAL_RATIO_TO_FLAT = 3.5  # reported only: it follows the CPU's balance of entropy to pixel work
TOLERANCE = 0.15


def decode_cpu_s(source):
    start = time.process_time()
    with Image.open(source) as image:
        image.convert("RGB")
    return time.process_time() - start


def jpeg_of(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return file.getvalue()


def decode_ratios(files):
    """Over noise, and over a flat image. They alternate, so that drift favours none."""
    pixels = np.random.default_rng(0).integers(0, 256, (375, 500, 3), dtype=np.uint8)
    noise, flat = jpeg_of(pixels), jpeg_of(np.full_like(pixels, 128))
    times_s = [
        [decode_cpu_s(source) for source in (file, io.BytesIO(noise), io.BytesIO(flat))]
        for file in files
    ]
    images_s, noise_s, flat_s = np.sum(times_s, axis=0).tolist()
    return images_s / noise_s, images_s / flat_s


def pixels_of(file):
    with Image.open(file) as image:
        return image.width * image.height


def against(real, measured):
    return {"real": real, "measured": round(measured, 3), "error": round(measured / real - 1, 4)}


def measure(rounds):
    files = sorted(ensure_images().glob("*/*.JPEG"))
    kb = np.array([file.stat().st_size for file in files]) / 1000
    kilopixels = np.array([pixels_of(file) for file in files]) / 1000
    columns = {"file_kb": kb, "kilopixels": kilopixels, "bits_per_pixel": 8 * kb / kilopixels}
    ratios, to_flat = zip(*(decode_ratios(files) for _ in range(rounds)), strict=True)
    return {
        "images": len(files),
        "mean_file_kb": against(REAL_MEAN_FILE_KB, float(kb.mean())),
        "decode_ratio": against(REAL_DECODE_RATIO, float(np.median(ratios))),
        "decode_ratio_by_round": [round(ratio, 3) for ratio in ratios],
        "decode_ratio_to_flat": against(REAL_RATIO_TO_FLAT, float(np.median(to_flat))),
        "percentiles": PERCENTILES,
        **{
            name: {
                "real": REAL_PERCENTILES[name],
                "measured": np.percentile(values, PERCENTILES).round(1).tolist(),
            }
            for name, values in columns.items()
        },
        "architecture": platform.machine(),
        "pillow": PIL.__version__,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="results/benchmarks/imagenet-style.json")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    result = measure(arguments.rounds)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(result, indent=2) + "\n")
    judged = {name: result[name] for name in ("mean_file_kb", "decode_ratio")}
    for name, row in judged.items():
        print(f"{name}: {row['measured']} against {row['real']} ({row['error']:+.1%})")
    return int(any(abs(row["error"]) > TOLERANCE for row in judged.values()))


if __name__ == "__main__":
    sys.exit(main())
