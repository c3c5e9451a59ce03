"""Imported by a rank's fork server, so that its workers inherit what a rank's own forks would."""

from ddp_bench.process.heartbeat import enable_stack_dumps

enable_stack_dumps()
