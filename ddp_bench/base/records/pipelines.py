"""Records of the image pipelines that `sweep --pipeline` compares."""

from ddp_bench.base.location import PACKAGE_FOLDER
from ddp_bench.base.records.base import Record
from ddp_bench.base.records.case import PipelineName
from ddp_bench.base.records.settings import Settings


class PipelineResult(Record):
    """One image pipeline at its own best settings."""

    dataset: str
    world_size: int
    step: str
    pipeline: PipelineName
    settings: Settings
    samples_per_s: float
    interval: tuple[float, float] | None = None  # 95%
    cpu_seconds_per_image: float | None = None  # loading's, without the step's
    peak_memory_bytes: int | None = None
    predicted_cores_per_gpu: float | None = None  # to keep the step fed, with one for the step
    predicted_disk_bytes: int | None = None  # for `resized`: copies of the whole dataset


class PipelineChange(Record):
    """A change to a pipeline that can be tried, by running its case with `pipeline`."""

    pipeline: PipelineName
    code: str | None = None  # the change, to paste
    sends_uint8: bool = True


def source_code(name: PipelineName) -> str:
    """A pipeline's module without its docstring. It is read as text, which needs no torch."""
    module = "spdl_threads" if name == "spdl" else name
    file = PACKAGE_FOLDER / "trials" / "datasets" / "pipelines" / f"{module}.py"
    return file.read_text(encoding="utf-8").split('"""', 2)[2].strip()
