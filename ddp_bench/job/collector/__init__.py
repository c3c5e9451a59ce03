"""The side of `ddp-bench run` that stays outside the job, and makes its report."""
