from dataclasses import replace

import numpy as np
import pytest

from ddp_bench.analysis.diagnosis.advice import diagnose
from ddp_bench.analysis.diagnosis.cache_advice import Room
from ddp_bench.analysis.diagnosis.predictions import SEND_UINT8
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.run import Breakdown, Images, Stage
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Trial

FOUR_CORES = Resources(cores=4, step_s=0.01)


def costs(cpu_s=0.0, wait_s=0.0, **more):
    return Profile(4, np.full(40, cpu_s), np.full(40, wait_s), np.zeros(1), np.zeros(1), **more)


def stages(waiting=(), **seconds):
    total = sum(seconds.values())
    return Breakdown(
        stages=[
            Stage(
                name=name,
                seconds_per_sample=time,
                cpu_seconds_per_sample=0.0 if name in waiting else time,
                share=time / total,
            )
            for name, time in seconds.items()
        ]
    )


def trial(rate, bottleneck="cpu", workers=4, **more):
    """Batches of one sample."""
    fields = {"dataset": "d", "world_size": 1, "batch_size": 1, "step": "resnet50", **more}
    return Trial(settings=Settings.of(workers), samples_per_s=rate, bottleneck=bottleneck, **fields)


def gain_of(diagnosis, word):
    (what_if,) = (what_if for what_if in diagnosis.what_ifs if word in what_if.change)
    return what_if.gain


def words(diagnosis):
    changes = [what_if.change for what_if in diagnosis.what_ifs]
    return " ".join([*diagnosis.findings, *diagnosis.remedies, *changes])


def test_what_ifs_are_predicted_best_first_and_small_ones_left_out():
    breakdown = stages(tokenize=6, mask=3.7, pad=0.3)
    found = diagnose(trial(10), costs(0.4), FOUR_CORES, 100, breakdown)
    assert [what_if.gain for what_if in found.what_ifs] == pytest.approx([2.5, 2, 1.59], rel=0.03)
    assert "tokenize" in found.what_ifs[0].change
    assert found.what_ifs[0].cores_freed == pytest.approx(2.4, rel=0.03)
    assert not any(what_if.measured for what_if in found.what_ifs)


@pytest.mark.parametrize(("queued_s", "advised"), [(0.0, True), (0.05, False)])
def test_waiting_for_a_core_is_not_waiting_for_storage(queued_s, advised):
    profile = costs(0.04, 0.02, queued_s=queued_s)
    found = diagnose(trial(60), profile, Resources(cores=4, step_s=0.001), None, Breakdown())
    assert ("storage" in words(found)) == advised


def test_a_gain_respects_the_ceiling_and_the_steps_need_for_cores():
    breakdown, two_cores = stages(tokenize=9, pad=1), Resources(cores=2, step_s=0.05)
    capped = diagnose(trial(10, workers=2), costs(0.2), two_cores, 18, breakdown)
    assert gain_of(capped, "tokenize") == pytest.approx(1.8)
    in_a_job = diagnose(trial(10, workers=2), costs(0.2), two_cores, None, breakdown)
    assert gain_of(in_a_job, "tokenize") == pytest.approx(2, rel=0.03)

    busy, half = replace(two_cores, step_cpu_s=0.05), stages(tokenize=1, pad=1)
    shared = diagnose(trial(5, workers=2), costs(0.35), busy, 20, half)
    assert gain_of(shared, "tokenize") == pytest.approx(0.4 / 0.225, rel=0.06)


def test_waiting_is_put_down_to_storage_and_more_cores_do_not_help():
    breakdown = stages(["fetch"], fetch=9, parse=1)
    found = diagnose(trial(10, "io"), costs(0.04, 0.36), FOUR_CORES, 1000, breakdown)
    assert gain_of(found, "end the wait at fetch") == pytest.approx(10, rel=0.1)
    assert gain_of(found, "parse") == pytest.approx(1.11, rel=0.02)
    assert "cores" not in words(found)


def test_every_finding_and_what_if_has_a_kind():
    found = diagnose(trial(10), costs(0.4), FOUR_CORES, 100, stages(tokenize=6, ToTensor=4))
    kinds = [finding.kind for finding in found.findings_with_kinds()]
    assert kinds == ["cause", "limit", "loss", "stages", "missing_cores"]
    assert {(each.kind, each.stage) for each in found.what_ifs} == {
        ("remove_cause", "tokenize"),
        ("uint8", None),
        ("more_cores", None),
    }


def test_uint8_is_one_what_if_with_code():
    breakdown = stages(decoding=5, ToTensor=2, Normalize=2, collating=1)
    found = diagnose(trial(10), costs(0.36, send_s=0.04), FOUR_CORES, 100, breakdown)
    assert gain_of(found, SEND_UINT8) == pytest.approx(10 / (5 + 0.5 + 0.25), rel=0.04)
    assert sum("PILToTensor" in (what_if.code or "") for what_if in found.what_ifs) == 1
    assert "GPU" not in " ".join([*found.remedies, *(w.change for w in found.what_ifs)])


@pytest.mark.parametrize("bottleneck", ["cpu", "handoff"])
def test_a_text_job_gets_no_advice_about_images(bottleneck):
    breakdown = stages(**{"Tokenizer.decode": 8, "JSONDecoder.raw_decode": 2})
    found = diagnose(trial(10, bottleneck), costs(0.3, send_s=0.1), FOUR_CORES, 100, breakdown)
    assert found.remedies
    assert not any(word in words(found) for word in ("image", "uint8"))


def test_at_the_ceiling_nothing_is_advised_whatever_the_bottleneck_was_called():
    found = diagnose(trial(99), costs(0.04), FOUR_CORES, 100, stages(tokenize=1))
    assert (found.remedies, found.what_ifs) == ((), ())
    assert "keeps up" in words(found)
    assert "cores" not in words(found)


def test_the_h200s_slowed_step_and_idle_gpu_are_both_told():
    h200 = Resources(cores=16, step_s=0.049, step_cpu_s=0.048, device_s=0.030)
    measured = trial(1 / 0.073, workers=16, step_s=0.071)
    said = words(diagnose(measured, costs(0.9), h200, 1 / 0.049, Breakdown()))
    assert "gives 67% of that" in said
    assert "takes 71 ms beside them and 49 ms alone, 1.4× as long" in said
    assert "only 61% of a step" in said
    assert "torch.compile" in said
    assert "keeps up" not in said

    calm = replace(h200, device_s=0.047)
    said = words(diagnose(trial(20, "step", step_s=0.05), costs(0.1), calm, 20.4, Breakdown()))
    assert not any(word in said for word in ("slow the step", "torch.compile"))


def test_a_gpu_that_idles_beside_an_idle_host_is_not_blamed_on_launching():
    ranks = Resources(cores=16, step_s=0.1, step_cpu_s=0.02, device_s=0.05)
    said = words(diagnose(trial(80, "step", world_size=8), costs(0.1), ranks, 80, Breakdown()))
    assert "other ranks" in said
    assert "torch.compile" not in said


@pytest.mark.parametrize(
    ("bottleneck", "profile", "limits", "cause", "gain"),
    [
        ("sampler", costs(0.004, draw_s=0.03), {}, "sampler", 4),
        ("io", costs(0.0, 0.08), {"active_workers": 1}, "idle_workers", 4),
        ("cpu", costs(0.08), {"worker_cores": 1}, "affinity", 4),
        ("epoch_start", costs(0.004, boot_wait_s=1.0), {"epoch_batches": 100}, "start", 2),
        ("epoch_start", costs(0.004, stop_s=0.25), {"epoch_batches": 100}, "stop", 2),
    ],
)
def test_each_cause_has_its_own_remedy(bottleneck, profile, limits, cause, gain):
    resources = replace(FOUR_CORES, **limits)
    found = diagnose(trial(10, bottleneck), profile, resources, None, Breakdown())
    (remedy,) = (what_if for what_if in found.what_ifs if what_if.cause == cause)
    assert found.cause == cause and remedy.gain == pytest.approx(gain, rel=0.05)
    assert "bytes" not in words(found) and "Run on" not in words(found)


def test_time_that_no_cost_accounts_for_is_called_unexplained():
    assert "unexplained" not in words(diagnose(trial(10), costs(0.4), FOUR_CORES, 100, Breakdown()))
    found = diagnose(trial(2), costs(0.4), FOUR_CORES, 100, Breakdown())
    assert "80% of the time is unexplained" in words(found)


@pytest.mark.parametrize(
    ("free_bytes", "flag", "gain"),
    [
        (10e9, "700MB`.", 1.92),
        (0.6e9, "400MB`. Decoded, the data takes about 629 MiB, so only 48%", 1.3),
    ],
)
def test_the_decoded_cache_is_advised_in_the_memory_that_the_files_leave(free_bytes, flag, gain):
    images = Images(cacheable_share=1, decoded_bytes=600_000, encoded_bytes=100_000)
    breakdown = stages(decoding=6, RandomResizedCrop=4).model_copy(update={"images": images})
    found = diagnose(trial(10), costs(0.4), FOUR_CORES, 100, breakdown, Room(1000, free_bytes))
    assert gain_of(found, f"--decoded-cache {flag}") == pytest.approx(gain, rel=0.02)


def test_a_job_whose_cache_has_room_is_not_told_to_decode_less():
    breakdown, room = stages(decoding=6, ColorJitter=4), Room(1000, 10**10, is_cached=True)
    found = diagnose(trial(10), costs(0.4), FOUR_CORES, 100, breakdown, room)
    assert "ColorJitter" in found.remedies[0] + found.findings[0]
    assert not [remedy for remedy in found.remedies if "ecod" in remedy]


def test_garbage_collection_is_taken_from_the_longest_batches():
    spiky = replace(
        costs(receive_s=1e-6, receive_busy_s=0.03), cpu_s=np.tile([0.009, 0.009, 0.045], 20)
    )
    breakdown = stages(**{"garbage collection": 12, "read": 9})
    found = diagnose(trial(45, workers=1), spiky, FOUR_CORES, None, breakdown)
    assert gain_of(found, "gc.freeze") == pytest.approx(2.2, rel=0.05)


@pytest.mark.parametrize(("throttled", "advice"), [(True, "bandwidth"), (False, "a retry")])
def test_waits_that_all_workers_meet_at_once_are_a_limit_and_no_slow_sample(throttled, advice):
    profile = costs(0.001, [0.01] * 36 + [1.0] * 4, throttled=throttled)
    found = diagnose(trial(15, "stalls"), profile, FOUR_CORES, None, stages(["get"], get=1))
    assert advice in found.remedies[0]
