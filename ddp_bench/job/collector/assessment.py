"""Turns a watched loader's record into its trials, its diagnosis and the settings to use."""

import math
from dataclasses import replace
from typing import NamedTuple

from ddp_bench.analysis.diagnosis.advice import diagnose
from ddp_bench.analysis.diagnosis.bottleneck import with_bottleneck
from ddp_bench.analysis.diagnosis.cache_advice import Room
from ddp_bench.analysis.diagnosis.findings import CORE_WAIT_WORTH_SAYING
from ddp_bench.analysis.diagnosis.padding import with_padding
from ddp_bench.analysis.diagnosis.predictions import WORTH_SAYING, with_what_ifs
from ddp_bench.analysis.estimates.summary import summarize
from ddp_bench.analysis.search.pick import TOLERANCE
from ddp_bench.analysis.search.space import Space, best_guess
from ddp_bench.analysis.simulation.simulate import predict
from ddp_bench.base import units
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.run import Diagnosis, Finding, Recommendation, WhatIf
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Trial
from ddp_bench.base.telemetry.sharing import cores_per_rank
from ddp_bench.job.collector.loader_record import LEAST_BATCHES, LoaderRecord
from ddp_bench.job.collector.seen_causes import (
    breakdown_of,
    with_hang,
    with_other_load,
    with_uneven_ranks,
    with_worker_limits,
)
from ddp_bench.job.collector.slow_rank import slow_rank
from ddp_bench.job.collector.tally import SettingTally
from ddp_bench.job.in_rank.periods import profile_of_periods, resources_of

_LEAST_BASELINE = 32  # batches at the job's own settings, to measure a gain against


class _Model(NamedTuple):
    """What predicts a watched loader's rate at other settings."""

    profile: Profile
    resources: Resources
    most_gain: float  # the speed-up if the job never waited for data or for a core
    keeps_up: bool  # the step is the limit

    def gain(self, now: Settings, then: Settings) -> float:
        """Predicts the speed-up from changing the settings `now` to `then`."""
        then_rate = predict(self.profile.with_handoff(), self.resources, [then])[0]
        return min(
            self.most_gain, float(then_rate / predict(self.profile, self.resources, [now])[0])
        )


def trial_of(record: LoaderRecord, tally: SettingTally) -> Trial:
    """Reports the time that a loader spent at one setting as a `Trial`, as a sweep would."""
    facts = record.first_facts
    world_size = len(record.latest)
    observation = tally.observation(world_size)
    trial = Trial(
        dataset=facts.dataset,
        loader=record.name,
        world_size=world_size,
        batch_size=facts.batch_size,
        step="training" if record.trains else "validation",
        settings=tally.settings,
        finished=True,
    )
    trial = summarize(trial, [observation])
    figures = {
        "epoch_start_s": observation.start_s or None,
        "data_wait_by_rank": trial.data_wait_by_rank if len(tally.ranks) == world_size else None,
    }
    return trial.model_copy(update=figures)


def assess(record: LoaderRecord) -> tuple[Diagnosis | None, Recommendation | None, int | None]:
    """The diagnosis of the latest setting, the recommendation, and the straggler's rank."""
    tally = record.chosen
    if tally.batches < LEAST_BATCHES:
        return None, None, None
    profile = profile_of_periods(tally.by_rank)
    resources = _resources(record, tally)
    trial = with_bottleneck(trial_of(record, tally), profile, resources)
    if trial.straggler_rank is not None:
        straggler = tally.profiled_ranks[trial.straggler_rank]
        trial = trial.model_copy(update={"straggler_rank": straggler})
    slow, why_slow = slow_rank(record, trial, resources) or (None, None)
    if slow is not None:
        trial = trial.model_copy(update={"straggler_rank": slow})
    breakdown = breakdown_of(tally, list(tally.ranks) if slow is None else [slow])
    diagnosis = diagnose(
        trial, profile, resources, None, breakdown, _room(record), record.first_facts.spec
    )
    # The general finding about a slowed step needs a measured ceiling, which a watched job lacks.
    # It is replaced by one from the step's measured wait for a core.
    replaced = {"slowed_step"}
    if why_slow and diagnosis.cause == "straggler":
        replaced.add("cause")
    findings = (
        *([Finding("cause", why_slow)] if why_slow else ()),
        *(each for each in diagnosis.findings_with_kinds() if each.kind not in replaced),
        *(Finding("slowed_step", text) for text in _slowed_step(tally)),
    )
    diagnosis = diagnosis.model_copy(update={"loader": record.name}).with_findings(findings)
    most_gain = 1 / trial.ceiling_share if trial.ceiling_share else math.inf
    model = _Model(profile, resources, most_gain, trial.bottleneck == "step") if profile else None
    pick = _recommend(record, tally, model)
    # The tuner's suggestions that only the user can apply become remedies too.
    by_hand = (
        WhatIf(
            change=f"Set {each.settings} {each.condition}.",
            gain=min(each.gain, most_gain),
            measured=False,
            cause="settings",
            kind="settings",
        )
        for each in (record.advice.suggestions if record.advice else ())
        if each.condition and diagnosis.bottleneck != "step"
    )
    diagnosis = with_what_ifs(diagnosis, [*by_hand, *diagnosis.what_ifs])
    diagnosis = with_padding(diagnosis, trial, record.first_facts.framework)
    diagnosis = with_hang(diagnosis, record)
    diagnosis = with_other_load(diagnosis, record)
    diagnosis = with_uneven_ranks(diagnosis, record)
    return diagnosis, pick, trial.straggler_rank


def _room(record: LoaderRecord) -> Room | None:
    """Says what the job has to cache and its free memory, for the advice on the decoded cache.

    None if the job already has a cache that does not serve all its images.
    """
    spec = record.first_facts.spec
    ranks = record.chosen.ranks.values()
    epochs = max(rank.later_starts + rank.ended_an_epoch for rank in ranks)
    seen = round(sum(rank.samples for rank in ranks) / epochs) if epochs else None
    if batches := record.latest[min(record.latest)].epoch_batches:
        seen = round(batches * sum(rank.samples / rank.batches for rank in ranks))
    if (cache := record.cache) and (cache.full or not cache.images):
        return None
    return Room(seen, spec.place.memory_available, is_cached=cache is not None)


def _resources(record: LoaderRecord, tally: SettingTally) -> Resources:
    """The cores, the step and the epoch's length, as the queue model needs them."""
    cores, sharing = cores_per_rank([facts.spec.place for facts in record.facts.values()])
    resources = resources_of(tally.by_rank, cores, sharing)
    rank = tally.ranks[min(tally.ranks)]
    if rank.later_starts and rank.latest_start and len(record.tallies) == 1:
        # A loop may leave each epoch early, and a stream has no length.
        seen = round(rank.latest_start.first_batch / rank.later_starts)
        resources = replace(resources, epoch_batches=max(1, seen))
    return with_worker_limits(resources, record, tally)


def _recommend(
    record: LoaderRecord, tally: SettingTally, model: _Model | None
) -> Recommendation | None:
    """What --tune found, or else the setting that is predicted to be best."""
    advice = record.advice if record.advice and record.advice.settings else None
    by_hand = {each.settings: each.gain for each in advice.suggestions} if advice else {}
    if advice and advice.settings in by_hand:
        settings = advice.settings
    elif advice or record.changes:
        settings = tally.settings
    elif model:
        settings = _predicted_best(record, tally, model)
    else:
        return None
    trial = trial_of(record, tally)
    predicted = settings != tally.settings
    rate = trial.samples_per_s
    if predicted:
        gain = model and min(
            model.most_gain, by_hand.get(settings) or model.gain(tally.settings, settings)
        )
        rate = rate * gain if rate and gain else None
    start_rate, start_predicted = None, False
    if settings != record.first_facts.values.settings():
        start_rate, start_predicted = _starting_rate(record, tally, model)
    return Recommendation(
        dataset=trial.dataset,
        loader=record.name,
        world_size=trial.world_size,
        batch_size=trial.batch_size,
        step=trial.step,
        settings=settings,
        samples_per_s=rate or None,
        gain_over_start=rate / start_rate if rate and start_rate else None,
        start_predicted=start_predicted,
        predicted=predicted,
    )


def _starting_rate(
    record: LoaderRecord, tally: SettingTally, model: _Model | None
) -> tuple[float | None, bool]:
    """The samples/s at the script's own settings, and whether that figure is a prediction."""
    initial = record.first_facts.values.settings()
    start = record.tallies.get(initial)
    if start and start is not tally and _mean_step_s(start) < _mean_step_s(tally) / 10:
        start = None  # its batches were only skipped, as on a resume
    measured = trial_of(record, start).samples_per_s if start else None
    if start is tally or (start and start.batches >= _LEAST_BASELINE):
        return measured, False
    present = trial_of(record, tally).samples_per_s
    if not (model and present):
        return None, False
    # The few first batches also bear the tuner's own start, which would flatter the gain.
    expected = present * model.gain(tally.settings, initial)
    return max(expected, measured or 0.0), expected > (measured or 0.0)


def _mean_step_s(tally: SettingTally) -> float:
    return min(rank.step_s / rank.batches for rank in tally.ranks.values())


def _predicted_best(record: LoaderRecord, tally: SettingTally, model: _Model) -> Settings:
    """The setting that the model prefers, if it is faster or frees workers; else the present
    one."""
    profile = model.profile
    resources = model.resources
    now = tally.settings
    policy = record.policy
    budget = record.memory_budget()

    def allows(settings: Settings) -> bool:
        fits = settings.fits_within(now) or not budget.lacks(settings)
        return fits and not policy.objection(settings)

    pin = now.pin_memory or record.first_facts.gpu_uuid is not None
    best = best_guess(
        Space(resources.cores, pin=pin, allows=allows), profile.with_handoff(), resources
    )
    if best is None:
        return now
    gain = model.gain(now, best)
    limited = resources.active_workers or resources.worker_cores
    frees_workers = best.num_workers < now.num_workers * 0.7 and gain > 1 - TOLERANCE / 2
    helps = gain >= WORTH_SAYING and not model.keeps_up
    return best if helps or (frees_workers and not limited) else now


def _slowed_step(tally: SettingTally) -> list[str]:
    """Says so, in a list of one sentence, if the step's threads often wait for a core."""
    ranks = tally.ranks.values()
    share = sum(rank.queued_s for rank in ranks) / sum(rank.step_s for rank in ranks)
    if share < CORE_WAIT_WORTH_SAYING:
        return []
    rivals = "The workers, or other programs," if tally.settings.num_workers else "Other processes"
    return [
        f"{rivals} are slowing the step: its threads wait for a core for "
        f"{units.share(min(share, 1.0))} of its time."
    ]
