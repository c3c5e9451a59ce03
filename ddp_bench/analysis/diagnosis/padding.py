"""Advice for batches of token sequences: less padding, and like widths on all ranks.

Each gain is an upper bound, since it takes a step's time to be proportional to its positions.
"""

from importlib import metadata

import numpy as np

from ddp_bench.analysis.diagnosis.predictions import with_what_ifs
from ddp_bench.base import units
from ddp_bench.base.records.run import Diagnosis, Finding, WhatIf, WhatIfKind
from ddp_bench.base.records.tokens import TokenCounts
from ddp_bench.base.records.trial import Trial
from ddp_bench.base.suppression import suppress

HEAVY_PADDING = 0.15  # the share of the positions from which padding is a finding
_NOTABLE_IMBALANCE = 0.03  # the share of the step from which unequal batches are a finding
_TRAINER_POOL = 50  # the batches that Trainer's sampler sorts together, in a long enough epoch
_OUR_POOL = 100  # and those of DistributedBucketSampler
_POOLS_DRAWN = 20  # the pools that are simulated to predict the padding
_OUR_SAMPLER = """\
from ddp_bench.samplers import DistributedBucketSampler

sampler = DistributedBucketSampler(lengths, batch_size)  # call sampler.set_epoch in each epoch
loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate)"""


def with_padding(diagnosis: Diagnosis, trial: Trial, framework: str | None = None) -> Diagnosis:
    """Adds what padding and unequal batches cost, even where the loader keeps up."""
    counts = trial.observations[-1].token_counts if trial.observations else None
    if not counts or trial.padding is None:
        return diagnosis
    findings = []
    what_ifs = []
    if trial.padding >= HEAVY_PADDING:
        text = f"{units.share(trial.padding)} of the batches' positions are padding."
        findings.append(Finding("padding", text))
    if counts.imbalance and counts.imbalance >= _NOTABLE_IMBALANCE:
        text = (
            "The ranks' batches differ in length, and all wait for the longest. That is predicted "
            f"to cost {units.share(counts.imbalance)} of the step."
        )
        findings.append(Finding("token_imbalance", text))
    if findings and trial.step != "none" and not trial.step.startswith("emulated"):
        what_ifs = [_grouped(trial, counts, framework), _packed(trial, counts, framework)]
    others = diagnosis.findings_with_kinds()
    keeps_up = diagnosis.bottleneck == "step"
    said = [*findings, *others] if keeps_up else [*others, *findings]
    cause = "padding" if keeps_up and trial.padding >= HEAVY_PADDING else diagnosis.cause
    found = diagnosis.with_findings(said).model_copy(update={"cause": cause})
    return with_what_ifs(found, [*diagnosis.what_ifs, *what_ifs])


def grouped_padding(counts: TokenCounts, pool_batches: int) -> float:
    """The padding that remains if pools of so many batches are sorted by length before batching."""
    rows = counts.rows_per_batch or 1
    # Draw lengths from the quantiles that were seen, sort each pool, and cut it into batches.
    steps = len(counts.lengths)
    shares = np.random.default_rng(0).random((_POOLS_DRAWN, pool_batches * rows))
    lengths = np.interp(shares, (np.arange(steps) + 0.5) / steps, counts.lengths)
    batches = np.sort(lengths).reshape(-1, rows)
    widths = np.ceil(batches.max(axis=1) / counts.width_multiple) * counts.width_multiple
    return max(0.0, float(1 - batches.sum() / max(1.0, rows * widths.sum())))


def _grouped(trial: Trial, counts: TokenCounts, framework: str | None) -> WhatIf:
    """Predicts the gain from putting sequences of similar length in one batch."""
    batches = counts.epoch_batches or 4 * _OUR_POOL
    code = None
    if framework == "Trainer":
        how = f"{_trainers_switch()} in TrainingArguments"
        pool = min(_TRAINER_POOL, max(1, batches * trial.world_size // 4))
    else:
        how = "ddp_bench.samplers.DistributedBucketSampler"
        code = _OUR_SAMPLER
        pool = min(_OUR_POOL, batches) * trial.world_size
    padding = grouped_padding(counts, pool)
    longest = ", and pad each batch only to its longest sequence" if counts.fixed_width else ""
    change = f"Group the sequences by length, with {how}{longest}"
    return _what_if(trial, counts, "group_by_length", change, padding, code)


def _packed(trial: Trial, counts: TokenCounts, framework: str | None) -> WhatIf:
    """Predicts the gain from packing sequences, which leaves no padding."""
    how = ", with DataCollatorWithFlattening" if framework == "Trainer" else ""
    change = f"Pack several sequences into each row{how}, if the model's attention keeps them apart"
    return _what_if(trial, counts, "pack", change, 0.0, None)


def _what_if(
    trial: Trial,
    counts: TokenCounts,
    kind: WhatIfKind,
    change: str,
    padding: float,
    code: str | None,
) -> WhatIf:
    """Makes the what-if for a change that leaves this much `padding`.

    Only the step gets shorter. The time spent waiting for data stays.
    """
    step_share = (1 - (trial.padding or 0.0)) / (1 - padding) * (1 - (counts.imbalance or 0.0))
    wait = trial.data_wait or 0.0
    left = f"That leaves about {units.share(padding)} padding." if kind != "pack" else ""
    return WhatIf(
        change=f"{change}. {left}".rstrip(),
        code=code,
        gain=1 / max(1e-3, wait + (1 - wait) * step_share),
        measured=False,
        cause="padding",
        kind=kind,
        upper_bound=True,
        padding=padding,
    )


def _trainers_switch() -> str:
    """Names the installed Transformers' argument for grouping by length.

    It reads the source, because importing the library would take seconds.
    """
    with suppress(metadata.PackageNotFoundError, OSError):
        source = metadata.distribution("transformers").locate_file("transformers/training_args.py")
        if "train_sampling_strategy" not in source.read_text():
            return "group_by_length=True"
    return 'train_sampling_strategy="group_by_length"'
