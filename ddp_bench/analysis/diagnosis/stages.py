"""Turns sampled stacks into the stages of a `Breakdown`."""

from collections.abc import Iterator

from ddp_bench.base.records.run import Images, Stage
from ddp_bench.base.records.stacks import DECODING, OTHER, READING, UNEXPLAINED, Site, StackTimes

_MAKING = ("dataset", "collate")  # the parts of a loader that make a batch
_MOST_STAGES = 24  # the cheaper ones are added up as one
_LEAST_S = 0.1  # with less sampled time than this, nothing is concluded
# Sampled time is scaled up to the clock's by at most this factor. The rest is called unexplained.
_MOST_SCALE = 1.4


def making_stages(
    times: StackTimes, cpu_s: float, wait_s: float, samples: float, helped_s: float = 0.0
) -> list[Stage]:
    """Where a batch's time goes, the costliest stage first.

    The clocks give a batch's `cpu_s` and `wait_s`, and the stacks only divide each of them up.
    `helped_s` is the CPU time of other threads and of child processes. The stacks show it as a
    wait, at the line that waits for them, and there it is counted as work.
    """
    sampled_cpu_s = {site: s for site, s in times.cpu_s.items() if site.part in _MAKING}
    sampled_wait_s = {site: s for site, s in times.wait_s.items() if site.part in _MAKING}
    if not times.batches or sum(sampled_cpu_s.values()) + sum(sampled_wait_s.values()) < _LEAST_S:
        return []
    cpu = _scaled(sampled_cpu_s, times.batches, cpu_s)
    wait = _scaled(sampled_wait_s, times.batches, wait_s + helped_s)

    # Move the helpers' share of each wait over to CPU time. A read that mostly waits for helpers
    # is really a decode.
    helped_share = helped_s / (wait_s + helped_s) if helped_s else 0.0
    for site, seconds in list(wait.items()):
        work = site._replace(name=DECODING) if site.name == READING and helped_share > 0.5 else site
        cpu[work] = cpu.get(work, 0.0) + helped_share * seconds
        wait[site] -= helped_share * seconds
    # Keep the costliest sites, and add up the rest as one stage.
    wall = {site: cpu.get(site, 0.0) + wait.get(site, 0.0) for site in cpu | wait}
    ranked = sorted(filter(wall.get, wall), key=lambda site: -wall[site])
    groups = [(site, [site]) for site in ranked[:_MOST_STAGES]]
    if rest := ranked[_MOST_STAGES:]:
        groups.append((Site("dataset", OTHER), rest))
    stages = (
        Stage(
            **site._asdict(),
            seconds_per_sample=sum(wall[each] for each in sites) / samples,
            cpu_seconds_per_sample=sum(cpu.get(each, 0.0) for each in sites) / samples,
            share=sum(wall[each] for each in sites) / (cpu_s + wait_s + helped_s),
        )
        for site, sites in groups
    )
    return sorted(stages, key=lambda stage: -stage.share)


def other_stages(times: StackTimes, samples: float) -> Iterator[Stage]:
    """Finds the costliest site in the sampler, in a wrapper and in a worker's first batch.

    Each stage's share is of that part's time, and not of a whole batch's.
    """
    for part in ("sampler", "wrapper", "start"):
        sites = [site for site in {**times.cpu_s, **times.wait_s} if site.part == part]
        wall = {site: times.cpu_s.get(site, 0.0) + times.wait_s.get(site, 0.0) for site in sites}
        if sum(wall.values()) >= _LEAST_S:
            site = max(wall, key=wall.__getitem__)
            count = max(1, times.batches) * samples
            yield Stage(
                **site._asdict(),
                seconds_per_sample=wall[site] / count,
                cpu_seconds_per_sample=times.cpu_s.get(site, 0.0) / count,
                share=wall[site] / sum(wall.values()),
            )


def images_of(times: StackTimes) -> Images | None:
    """Says how much of the sampled decoding the cache could serve, and how large the data is.

    None if next to nothing was decoded.
    """
    decodes = times.decodes
    decoding = (
        s for site, s in times.cpu_s.items() if site.name == DECODING and site.part in _MAKING
    )
    if decodes.seconds < _LEAST_S / 2:
        return None
    share = decodes.seconds / max(decodes.seconds, sum(decoding))
    if decodes.videos:
        sizes, visits = zip(*decodes.videos.values(), strict=True)
        mean_bytes = round(sum(sizes) / len(sizes))
        return Images(cacheable_share=share, decoded_bytes=mean_bytes, files=_distinct(visits))
    if not decodes.weight:
        return Images(cacheable_share=share)
    return Images(
        cacheable_share=share,
        decoded_bytes=round(decodes.weighted_decoded_bytes / decodes.weight),
        encoded_bytes=round(decodes.weighted_encoded_bytes / decodes.weight) or None,
    )


def _distinct(visits: tuple[int, ...]) -> int:
    """Estimates how many videos there are, from how often each of those seen was visited.

    The more were seen only once, the more remain unseen. This is the Chao1 estimator.
    """
    once = visits.count(1)
    twice = visits.count(2)
    return round(len(visits) + once * (once - 1) / (2 * (twice + 1)))


def _scaled(sampled_s: dict[Site, float], batches: int, exact_s: float) -> dict[Site, float]:
    """Scales the sites' sampled time for one batch so that it adds up to the clock's `exact_s`."""
    total_s = sum(sampled_s.values()) / batches
    explained_s = min(exact_s, _MOST_SCALE * total_s)
    scaled = {site: s / batches * explained_s / total_s for site, s in sampled_s.items() if s}
    return scaled | {Site("dataset", UNEXPLAINED): exact_s - explained_s}
