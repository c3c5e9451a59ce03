import json

import pytest

from ddp_bench import compare
from ddp_bench.base.errors import UserError
from ddp_bench.base.records.machine import Machine, Software
from ddp_bench.base.records.run import Run
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Observation, Trial
from ddp_bench.commands.cli.main import run

MACHINE = Machine(cpu="Xeon", cores=4, memory_bytes=2**34, shm_bytes=2**30)


def trial(rate=1000.0, workers=2, noise=0.002, pss_bytes=10**9, **fields):
    observations = [
        Observation(
            **dict.fromkeys(("seconds", "epoch_s"), 1000 / rate * (1 + step * noise)),
            **dict.fromkeys(("samples", "epoch_samples"), 1000),
            **dict.fromkeys(("steady_batch_s", "start_s", "step_s"), 0.01),
            whole=True,
            batches=10,
            cpu_s=1.0,
            wait_s=(0.5,),
            pss_bytes=pss_bytes,
        )
        for step in (-1, 0, 1)
    ]
    usual = {"dataset": "synthetic", "world_size": 1, "batch_size": 100, "step": "none"}
    return Trial(
        **usual | fields,
        settings=Settings.of(workers),
        samples_per_s=rate,
        observations=observations,
    )


@pytest.fixture
def store(tmp_path):
    def write(*trials, machine=MACHINE, document=None):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        software = Software(versions={}, environment={})
        stored = Run(created="2025-01-01", machine=machine, software=software, trials=trials)
        path.write_text(json.dumps(document) if document else stored.model_dump_json())
        return str(path)

    return write


@pytest.mark.parametrize(
    ("new", "verdict", "status", "said"),
    [
        ([trial()], "equivalent", 0, "+0.0%"),
        ([trial(800)], "regressed", 1, "-20.0%"),
        ([trial(1300)], "improved", 0, "+30.0%"),
        ([trial(noise=0.2)], "inconclusive", 0, "longer"),
        ([trial(pss_bytes=2 * 10**9)], "regressed", 1, "memory grew by 100%"),
        ([trial(status="failed", reason="a worker died")], "regressed", 1, "a worker died"),
        ([trial(status="skipped", reason="no time")], "incomparable", 2, "no time"),
        ([trial(batch_size=50)], "incomparable", 2, "batch size 100 against 50"),
        ([trial(dataset="other")], "incomparable", 2, "dataset synthetic against other"),
        ([trial(workers=4)], "incomparable", 2, "missing from the new"),
        ([trial(), trial(workers=0, role="baseline")], "equivalent", 0, "+0.0%"),
        ([], "incomparable", 2, "missing from the new"),
    ],
)
def test_verdict_and_exit_status(store, capfd, new, verdict, status, said):
    files = store(trial()), store(*new)
    assert run(["compare", *files, "--json"]) == status
    assert json.loads(capfd.readouterr().out)["verdict"] == verdict
    for form in ("table", "markdown"):
        assert run(["compare", *files, "--format", form]) == status
        assert said in " ".join(capfd.readouterr().out.split())
    strict_status = 2 if verdict == "inconclusive" else status
    assert run(["compare", *files, "--strict"]) == strict_status


def test_other_hardware_is_named(store):
    other = MACHINE.model_copy(update={"cores": 8})
    result = compare(store(trial()), store(trial(), machine=other))
    assert (result.verdict, result.ratio, result.passed) == ("incomparable", None, False)
    assert "cores 4 against 8" in result.reason


def test_the_worst_case_decides(store):
    alone = compare(store(trial()), store(trial(800)))
    both = compare(store(trial(), trial(workers=4)), store(trial(800), trial(2000, workers=4)))
    assert (both.verdict, both.ratio) == ("regressed", pytest.approx(0.8))
    assert [case.verdict for case in both.cases] == ["regressed", "improved"]
    assert alone.interval[0] < 0.8 < alone.interval[1]


def pytest_json(cpu="Xeon", **means):
    benchmarks = [
        {"fullname": name, "stats": {"mean": mean, "stddev": mean / 100, "rounds": 10}}
        for name, mean in means.items()
    ]
    return {"machine_info": {"cpu": {"brand_raw": cpu}}, "benchmarks": benchmarks}


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        (pytest_json(a=1, b=1), "equivalent"),
        (pytest_json(a=1, b=1.25), "regressed"),
        (pytest_json(a=1), "incomparable"),
        (pytest_json("Epyc", a=1, b=1), "incomparable"),
        (None, "incomparable"),
    ],
)
def test_pytest_benchmark_json(store, new, verdict):
    assert compare(store(document=pytest_json(a=1, b=1)), store(document=new)).verdict == verdict


def test_names_cannot_break_the_markdown(store, capfd):
    file = store(trial(dataset="a|b<img>\n# c"))
    run(["compare", file, file, "--format", "markdown"])
    assert r"a\|b\<img\> \# c" in capfd.readouterr().out


def test_bad_input(store):
    file = store(trial())
    for targets, flags, said in [
        ([file], {}, "needs two"),
        ([file, file], {"base_ref": "main"}, "needs two"),
        ([file, file], {"margin": 5}, "--margin"),
        ([file, file], {"margin": 0}, "--margin"),
        ([file, file], {"gpus": 2}, "--gpus cannot change"),
        ([file, store(document={"benchmarks": [1]})], {}, "not as pytest-benchmark"),
        ([file, "absent.json"], {}, "absent.json"),
        (["synthetic", "synthetic"], {"num_workers": [1, 2]}, "one value"),
    ]:
        with pytest.raises(UserError, match=said):
            compare(*targets, **flags)
