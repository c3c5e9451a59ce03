"""Finds the rank whose loader holds up the others, and says why it is slow."""

from dataclasses import replace
from statistics import median

from ddp_bench.analysis.diagnosis.advice import diagnose
from ddp_bench.analysis.diagnosis.bottleneck import gains
from ddp_bench.base import units
from ddp_bench.base.records.profile import Resources
from ddp_bench.base.records.trial import Trial
from ddp_bench.base.telemetry.sharing import cores_per_rank
from ddp_bench.job.collector.loader_record import LoaderRecord
from ddp_bench.job.collector.seen_causes import breakdown_of
from ddp_bench.job.in_rank.periods import profile_of_periods

_MORE_WAIT = 0.1  # a slow rank waits for this share of the time more than the quickest


def slow_rank(record: LoaderRecord, trial: Trial, resources: Resources) -> tuple[int, str] | None:
    """Returns the slowest rank and a few sentences about it. None if the ranks wait alike."""
    tally = record.chosen
    waits = {
        number: rank.long_run_wait_s(trial.settings.num_workers) / (rank.wait_s + rank.step_s)
        for number, rank in tally.ranks.items()
    }
    rank = max(waits, key=waits.__getitem__)
    least = min(waits.values())
    if waits[rank] - least < _MORE_WAIT or trial.bottleneck == "step":
        return None
    quick = [wait for wait in waits.values() if wait < (waits[rank] + least) / 2]
    nodes = record.nodes
    alike = len(waits) - len(quick) - 1
    where = f", on node {nodes[rank]}," if len(set(nodes.values())) > 1 else ""
    said = [
        f"Rank {rank}{where} holds up the job: it waits for data "
        f"{units.share(min(1.0, waits[rank]))} of the time, and the others "
        f"{units.share(median(quick))}."
    ]
    if alike:
        said.append(f"It is the slowest of {alike + 1} slow ranks.")
    # Diagnose that rank as if it were the whole job, to name its own cause.
    if profile := profile_of_periods([tally.ranks[rank].periods]):
        places = (facts.spec.place for n, facts in record.facts.items() if nodes[n] == nodes[rank])
        cores, sharing = cores_per_rank(list(places))
        own = replace(resources, cores=cores, sharing=sharing)
        kind = next(each for each in gains(profile, own, trial.settings) if each != "straggler")
        alone = trial.model_copy(update={"bottleneck": kind, "straggler_rank": None})
        found = diagnose(alone, profile, own, None, breakdown_of(tally, [rank]))
        said += (f"Its cause: {text[0].lower()}{text[1:]}" for text in found.findings[:1])
    return rank, " ".join(said)
