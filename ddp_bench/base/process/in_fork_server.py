"""Imported by a rank's fork server, so that its workers inherit what a rank's own forks would."""

from ddp_bench.base.process.heartbeat import enable_stack_dumps
from ddp_bench.base.process.process_tree import KillForksOnExit, die_with_parent

enable_stack_dumps()
# A worker watches only the server, which lives as long as any worker: both would outlive the rank.
die_with_parent()
KillForksOnExit()
