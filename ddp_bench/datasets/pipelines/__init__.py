"""The image pipelines of `sweep --pipeline`. Each module imports nothing of ddp_bench, so a user
can copy it."""

from pathlib import Path

from ddp_bench.schema.case import PipelineName


def source_code(name: PipelineName) -> str:
    """A pipeline's module without its docstring. It is read as text, which needs no torch."""
    file = Path(__file__).with_name(f"{'spdl_threads' if name == 'spdl' else name}.py")
    return file.read_text(encoding="utf-8").split('"""', 2)[2].strip()
