"""The benchmarks reach into the engine, so they run here at their smallest. No time is judged."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import comparison, results, training
from benchmarks.gpu_check.checks import Check, Launch, Mismatch, Outcome
from benchmarks.gpu_check.machine import Machine
from benchmarks.gpu_check.parts import PARTS
from benchmarks.gpu_check.runner import PART_SECONDS, run_part

ROOT = Path(__file__).parents[1]
BENCHMARKS = ROOT / "benchmarks"
CPU = torch.device("cpu")
BOTH_WAYS = ["NCCL_MULTI_RANK_GPU_ENABLE", "NCCL_HOSTID"]
ONE_GPU = Machine("NVIDIA H100", 1, "3.12.3", "2.11.0", "5.17.0", "13.0", "2.28.9")


@pytest.mark.wide
@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("race.py --only ddp autopar-2 --shape 1x8 --rounds 1", "Times as fast"),
        ("recompute.py --layers 1 --rounds 1 --skip-compile", "nowhere above per-block checkpointing"),
        ("memory_accuracy.py --models resnet", "zero=3"),
    ],
)
def test_a_benchmark_runs_and_passes_its_own_checks(tmp_path, command, printed):
    script, *arguments = command.split()
    done = subprocess.run(
        [sys.executable, BENCHMARKS / script, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert printed in done.stdout


def recorded(path, part):
    (run,) = json.loads(path.read_text())["runs"]
    return run["parts"][part]


def statuses(path, part):
    return {name: each["status"] for name, each in recorded(path, part).items()}


@pytest.mark.wide
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("part", PARTS)
def test_each_part_of_the_gpu_check_passes_on_cpus(tmp_path, part):
    path = tmp_path / "results.json"
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={part} --cpu --deadline 1400 --results {path}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "nothing ran on a GPU" in done.stdout
    # A CPU has only its own flash kernel, which takes no dropout.
    skipped = [name for name, status in statuses(path, part).items() if status != "passed"]
    assert all(name.startswith(("efficient:", "cuDNN:", "flash: full mask, dropout")) for name in skipped)


@pytest.mark.wide
def test_the_gpu_check_goes_on_after_a_failure_a_crash_and_a_hang(tmp_path, monkeypatch, capsys):
    path = tmp_path / "results.json"

    def differs(device):
        raise Mismatch("It is wrong.", {"error": float("nan")})

    def hangs(device):
        (tmp_path / "child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)

    planted = [
        Check("differs", differs),
        Check("raises", lambda device: 1 / 0),
        Check("crashes", lambda device: os.kill(os.getpid(), signal.SIGKILL)),
        Check("hangs", hangs, limit_seconds=1),
        Check("reads", lambda device: {"so far": list(json.loads(path.read_text())["runs"][0]["parts"]["planted"])}),
    ]
    real = [check for check in PARTS["attention"](ONE_GPU) if check.name == "torch's choice: bias per head"]
    monkeypatch.setitem(PARTS, "planted", lambda machine: planted + real)
    assert gpu_check.main(["planted", "--cpu", "--results", str(path)]) == 1

    found = recorded(path, "planted")
    assert [each["status"] for each in found.values()] == ["failed"] * 2 + ["crashed", "timed out"] + ["passed"] * 2
    assert found["differs"]["figures"] == {"error": "NaN"}
    assert "ZeroDivisionError" in found["raises"]["detail"]
    assert "in hangs" in found["hangs"]["detail"]
    assert found["reads"]["figures"] == {"so far": ["differs", "raises", "crashes", "hangs"]}
    assert found[real[0].name]["figures"]["error of weight_changes"] > 0
    assert "TIMED OUT  planted: hangs" in capsys.readouterr().out
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_part_ends_at_its_deadline():
    checks = [Check("hangs", lambda device: time.sleep(600)), Check("next", lambda device: {})]
    assert [outcome.status for _, outcome, _ in run_part(checks, 0, 0.2)] == ["timed out", "not run"]
    assert PART_SECONDS < 8 * 60


@pytest.mark.wide
def test_a_failure_on_one_rank_fails_the_check_and_the_next_gets_new_ranks():
    def adds(device):
        total = torch.tensor(int(os.environ["PLANTED"].removeprefix("rank ")) + 1)
        torch.distributed.all_reduce(total)
        return {"total": int(total)}

    def raises_on_rank_1(device):
        assert torch.distributed.get_rank() == 0, "planted"
        return adds(device)

    two = Launch(2, {"PLANTED": "rank {rank}"})
    checks = [
        Check("raises", raises_on_rank_1, two),
        Check("adds", adds, two),
        Check("connects", lambda device: 1 / 0, two, is_prerequisite=True),
        Check("needs the connection", adds, two),
        Check("does not", lambda device: {}),
    ]
    outcomes = [outcome for _, outcome, _ in run_part(checks, 0, PART_SECONDS)]
    assert [each.status for each in outcomes] == ["failed", "passed", "failed", "not run", "passed"]
    assert outcomes[0].detail.startswith("Rank 1: ") and "planted" in outcomes[0].detail
    assert outcomes[1].figures == {"total": 3}


def test_results_are_merged_by_machine_part_and_check(tmp_path):
    path, other = tmp_path / "new" / "results.json", replace(ONE_GPU, torch="2.13.0")
    results.record(path, ONE_GPU, "race", "eager", Outcome("passed"), 1)
    results.record(path, ONE_GPU, "tp", "T5", Outcome("failed"), 1)
    results.record(path, ONE_GPU, "tp", "Muon", Outcome("crashed"), 1)
    results.record(path, ONE_GPU, "tp", "T5", Outcome("passed"), 1)
    assert statuses(path, "race") == {"eager": "passed"}
    assert statuses(path, "tp") == {"T5": "passed", "Muon": "crashed"}
    results.record(path, other, "race", "eager", Outcome("failed"), 1)
    runs = json.loads(path.read_text())["runs"]
    assert [(Machine(**run["machine"]), run["parts"]["race"]["eager"]["status"]) for run in runs] == [
        (ONE_GPU, "passed"),
        (other, "failed"),
    ]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("race", "sees no CUDA GPU, so nothing was checked"),
        ("rank --cpu", "there is no part 'rank'"),
        ("race --cpu --only nobody", "no check has 'nobody' in its name"),
        ("race --cpu", "is not a results file"),
    ],
)
def test_the_gpu_check_says_why_it_cannot_start(tmp_path, monkeypatch, capsys, arguments, said):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    path = tmp_path / "notes.txt"
    path.write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([*arguments.split(), "--results", str(path)])
    assert said in capsys.readouterr().err
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    ("gpus", "nccl", "for_two", "for_four"),
    [
        (1, "2.28.9", ["NCCL_HOSTID"], ["NCCL_HOSTID"]),
        (1, "2.30.4", BOTH_WAYS, BOTH_WAYS),
        (2, "2.28.9", [None], ["NCCL_HOSTID"]),
        (8, "2.30.4", [None], [None]),
    ],
)
def test_ranks_share_a_gpu_in_each_way_that_nccl_has_if_there_are_too_few(gpus, nccl, for_two, for_four):
    machine = replace(ONE_GPU, gpus=gpus, nccl=nccl)
    for part, expected in (("zero", for_two), ("mesh", for_four)):
        launches = [check.launch for check in PARTS[part](machine) if check.is_prerequisite]
        assert [next(iter(each.environment), None) for each in launches] == expected
    for part in PARTS.values():
        names = [check.name for check in part(machine)]
        assert len(set(names)) == len(names)


@pytest.mark.wide
@pytest.mark.parametrize(("precision", "dropout"), [(None, 0), ("bf16", 0), ("fp16", 0), ("bf16", 0.3)])
@pytest.mark.parametrize("name", ["losses", "gradient_norms", "weight_changes"])
@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_the_comparison_notices_a_wrong_result(monkeypatch, precision, dropout, name, factor):
    def wrong(trial, device):
        course, model = training.with_autopar(trial, device)
        return replace(course, **{name: factor * getattr(course, name)}), model

    monkeypatch.setattr(comparison, "with_autopar", wrong)
    with pytest.raises(Mismatch, match=name):
        comparison.matches_reference(training.Trial({"precision": precision}, dropout=dropout), CPU)
