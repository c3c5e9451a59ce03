"""How close the `imagenet-style` files are to real ImageNet's, in bytes and in pixels.

The real figures come from 1,000 ImageNet files, one from each class. Exits with 1 if the mean file
size is more than 15% off.
"""

import argparse
import json
import platform
import sys
from pathlib import Path

import numpy as np
import PIL
from PIL import Image

from ddp_bench.trials.datasets.imagenet_style import ensure_images

PERCENTILES = [1, 10, 25, 50, 75, 90, 99]
REAL_PERCENTILES = {
    "file_kb": [4, 25, 57, 107, 146, 188, 374],
    "kilopixels": [20, 98, 167, 187, 188, 250, 853],
    "bits_per_pixel": [0.8, 1.5, 2.6, 4.6, 6.3, 7.7, 10.1],
}
REAL_MEAN_FILE_KB = 110
TOLERANCE = 0.15


def pixels_of(file):
    with Image.open(file) as image:
        return image.width * image.height


def against(real, measured):
    return {"real": real, "measured": round(measured, 3), "error": round(measured / real - 1, 4)}


def measure():
    files = sorted(ensure_images().glob("*/*.JPEG"))
    kb = np.array([file.stat().st_size for file in files]) / 1000
    kilopixels = np.array([pixels_of(file) for file in files]) / 1000
    columns = {"file_kb": kb, "kilopixels": kilopixels, "bits_per_pixel": 8 * kb / kilopixels}
    return {
        "images": len(files),
        "mean_file_kb": against(REAL_MEAN_FILE_KB, float(kb.mean())),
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
    arguments = parser.parse_args()
    result = measure()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(result, indent=2) + "\n")
    size = result["mean_file_kb"]
    print(f"mean file size: {size['measured']} kB against {size['real']} ({size['error']:+.1%})")
    return int(abs(size["error"]) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
