"""Moved to `ddp_bench.files`."""

from ddp_bench.files import write_whole as write_whole
