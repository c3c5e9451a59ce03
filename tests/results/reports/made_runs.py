"""Runs built by hand. Their figures are made up, to exercise the reports."""

from ddp_bench.base.records.case import Variant
from ddp_bench.base.records.machine import Gpu, Machine, Software
from ddp_bench.base.records.run import (
    Breakdown,
    Diagnosis,
    Notice,
    Recommendation,
    Run,
    Scaling,
    ScalingPoint,
    SlowSample,
    Stage,
    Strategy,
)
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Percentiles, RankTimeline, Trial

CPU = Machine(cpu="Test CPU", cores=2, memory_bytes=8 * 2**30, shm_bytes=2**26)
GPU = CPU.model_copy(
    update={"cores": 64, "gpus": (Gpu(name="Test GPU", memory_bytes=80 * 2**30),) * 8}
)
EMPTY = Run(
    created="2026-01-02T03:04:05Z",
    machine=CPU,
    software=Software(versions={"torch": "2.6.0"}, environment={"OMP_NUM_THREADS": "1"}),
)
TIMELINE = RankTimeline(
    arrived_s=tuple(0.3 + 0.1 * i for i in range(12)),
    stepped_s=tuple(0.34 + 0.1 * i for i in range(12)),
)


def made_run(datasets=("synthetic",), sizes=(1, 2), *, gpu=False, scale=1.0, text="decode"):
    """`text` goes wherever a user's words can, apart from the datasets' names."""
    step = "resnet50" if gpu else "emulated a100"
    pick = Settings.of(2, 2, persistent=True, pin=gpu)
    rates = {Settings(): 200, Settings.of(1): 310, Settings.of(2): 371, pick: 391.37}
    rates |= {Settings.of(2, 4): 365, Settings.of(4, 4, True): 394, Settings.of(4): 340}
    trials, picks, diagnoses, strategies, curves = [], [], [], [], []
    for dataset in datasets:
        for size in sizes:
            case = {"dataset": dataset, "world_size": size, "batch_size": 64, "step": step}
            trials += [_trial(case, settings, rate, scale, gpu) for settings, rate in rates.items()]
            failed = {"status": "failed", "reason": f"a worker died in {text}", "detail": text}
            trials.append(Trial(**case, settings=Settings.of(8), **failed))
            picks.append(
                Recommendation(
                    **case,
                    settings=pick,
                    samples_per_s=391.37 * scale,
                    gain_over_default=1.957,
                    gain_over_rule=1.055,
                    rule_workers=2,
                )
            )
            diagnoses.append(_diagnosis(dataset, size, scale, text))
            strategies.append(_strategy(case, scale, gpu, text))
        points = [
            ScalingPoint(world_size=size, samples_per_s=391 * scale, speedup=1, efficiency=1 / size)
            for size in sizes
        ]
        curves.append(Scaling(dataset=dataset, points=points, stops_after=1, loader_bound=True))
    parts = {
        "complete": True,
        "machine": GPU if gpu else CPU,
        "trials": tuple(trials),
        "recommendations": tuple(picks),
        "scaling": tuple(curves),
        "strategies": tuple(strategies),
        "diagnoses": tuple(diagnoses),
        "warnings": (Notice(kind="load", message=f"Other programs ran {text}."),),
    }
    return EMPTY.model_copy(update=parts)


def _trial(case, settings, rate, scale, gpu):
    return Trial(
        **case,
        settings=settings,
        role="candidate" if settings.num_workers else "baseline",
        finished=True,
        samples_per_s=rate * scale,
        interval=(rate * scale * 0.97, rate * scale * 1.03),
        data_wait=1 - rate / 1000,
        epoch_start_s=0.3,
        batch_wait_s=Percentiles(p50=0.01, p90=0.05, p99=0.2),
        cpu_cores=1.9,
        gpu_utilization=rate / 1000,
        utilization_source="cuda-events" if gpu else "emulated",
        nvml_utilization=1.0 if gpu else None,
        peak_memory_bytes=(400 + 40 * settings.queued_batches) * 2**20,
        bottleneck="straggler" if gpu else "cpu",
        straggler_rank=1023 if gpu else None,
        timeline=(TIMELINE,) * case["world_size"],
    )


def _diagnosis(dataset, size, scale, text):
    return Diagnosis(
        dataset=dataset,
        world_size=size,
        bottleneck="cpu",
        ceiling_samples_per_s=1000 * scale,
        breakdown=Breakdown(
            stages=(Stage(name=text, seconds_per_sample=0.004, share=0.8),),
            slowest=(SlowSample(sample=text, seconds=0.3),),
        ),
        findings=("No loader could gain more than 2.6×.", f"Most time goes to {text}."),
        remedies=(f"Make {text} cheaper.",),
    )


def _strategy(case, scale, gpu, text):
    return Strategy(
        **case,
        variant=Variant(accumulation=4, comm_hook=text),
        samples_per_s=420 * scale,
        interval=(400 * scale, 440 * scale),
        relative=1.07,
        speedup=1.9,
        efficiency=0.95,
        all_reduce_s=0.0021,
        peak_memory_bytes=2**29,
        gpu_memory_bytes=2**33 if gpu else None,
        global_batch_size=512,
        learning_rate=0.2,
    )
