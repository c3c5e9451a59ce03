"""Where this package is installed."""

from importlib.resources import files
from pathlib import Path

PACKAGE_FOLDER = Path(str(files("ddp_bench")))
