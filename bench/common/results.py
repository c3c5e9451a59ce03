"""Where the long benchmarks keep their figures, and what they do first."""

import compileall
import json
from pathlib import Path

from ddp_bench.base.telemetry.machine import this_machine, this_software


def compile_package():
    """As pip does when it installs, so that a start is not timed with compiling in it."""
    compileall.compile_dir(Path(__file__).parents[2] / "ddp_bench", quiet=1)


def save(name, figures):
    document = {
        "machine": this_machine().model_dump(mode="json"),
        "versions": this_software().versions,
        **figures,
    }
    path = Path(__file__).parents[2] / "results" / "benchmarks" / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=1) + "\n")
