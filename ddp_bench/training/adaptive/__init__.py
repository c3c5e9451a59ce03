"""Retunes a DataLoader while it feeds a training job. docs/adaptive.md describes it."""

from ddp_bench.training.adaptive.attach import iterate

__all__ = ["iterate"]
