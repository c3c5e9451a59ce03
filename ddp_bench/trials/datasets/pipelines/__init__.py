"""The image pipelines of `sweep --pipeline`. Each module imports nothing of ddp_bench, so a user
can copy it."""
