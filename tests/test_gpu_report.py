"""`make gpu-report`: all its stages on the CPU, and what becomes of a stage that fails."""

import json
import os
import subprocess
import sys
from unittest import mock

import psutil
import pytest

from benchmarks.gpu_report import process, schedule, tables
from benchmarks.gpu_report.run import Run
from benchmarks.gpu_report.stages import DEFAULT_SECONDS, MACHINE, STAGES, Stage
from tests.support.bare_host import ROOT, bare_environment

COMMAND = [sys.executable, "-m", "benchmarks.gpu_report"]
ENGINES = ["unrolled", "transformers", "scanned", "scanned, WHILE"]
# Stages whose ends are known. Each first saves a result.
FAKE_STAGES = """
import os, subprocess, sys, time

def passes(run, results):
    results.add("Machine", {"fact": results.path.stem, "value": os.environ.get("XLA_FLAGS")})

def aborts(run, results):
    results.add("Checks", {"check": "before the abort", "error": float("inf")})
    print("a bad instruction")
    os._exit(134)

def hangs(run, results):
    worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    results.add("Checks", {"check": "before the hang", "worker": worker.pid})
    time.sleep(600)
"""


def read_report(folder):
    report = json.loads((folder / "report.json").read_text())
    return {stage["stage"]: stage["status"] for stage in report["stages"]}, report["tables"]


@pytest.mark.slow
@pytest.mark.long
def test_every_stage_runs_small_without_the_servers_packages(tmp_path):
    command = [*COMMAND, "--small", "--out", tmp_path, "--seconds", "3000"]
    ended = subprocess.run(command, env=bare_environment(tmp_path), cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    statuses, found = read_report(tmp_path)
    assert statuses == {stage.name: "passed" for stage in (MACHINE, *STAGES)}

    checks = found[tables.CHECKS]
    passed = " ".join(check["check"] for check in checks if check["outcome"] == "passed")
    for topic in ("attention", "grouped matmul", "recurrence", "restart", "llama", "mixtral", "qwen3.5", "llava"):
        assert topic in passed
    kernels = [check for check in checks if "error" in check]
    assert len(kernels) == 3
    assert all(0 < check["error"] <= check["allowed"] and "interpreted" in check["back end"] for check in kernels)

    decodes = found[tables.DECODE]
    assert [(one["engine"], one["streams"]) for one in decodes] == [(name, n) for name in ENGINES for n in (1, 4)]
    theirs = {one["streams"]: one["ms a step"] for one in decodes if one["engine"] == "transformers"}
    for one in decodes:
        assert 8 < one["mean keys"] < 32
        assert one["tokens/s"] * one["ms a step"] == pytest.approx(1000 * one["streams"])
        assert one["x transformers"] == pytest.approx(theirs[one["streams"]] / one["ms a step"])
    assert [one["engine"] for one in found[tables.PREFILL]] == ENGINES
    requests = {one["requests"] for one in found[tables.HOST]}
    assert requests == {"greedy", "top-k and top-p", "greedy, no adapter", "greedy, one adapter"}
    assert {one["block queries"] for one in found[tables.ATTENTION] if "microseconds" in one} == {None, 8}
    listed = [one["back end"] for one in found[tables.EXPERTS]]
    listed += [one["what"] for one in found.get(tables.UNAVAILABLE, [])]
    assert sorted(listed) == ["pallas-mosaic", "pallas-triton"]

    text = (tmp_path / "report.md").read_text()
    assert text in ended.stdout and "rehearsal on the CPU" in text and "| scanned, WHILE | 4 |" in text


def test_without_a_gpu_nothing_is_measured(tmp_path):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [*COMMAND, "--out", tmp_path, "--stages", "lora"]
    ended = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 1 and "JAX has no GPU here" in ended.stdout
    assert read_report(tmp_path)[0] == {"machine": "failed", "lora": "not run"}


@pytest.mark.parametrize("cores", [1, 16])
def test_a_stage_that_dies_or_hangs_keeps_its_results_and_the_rest_go_on(tmp_path, monkeypatch, cores):
    (tmp_path / "fake.py").write_text(FAKE_STAGES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("XLA_FLAGS", "--users")
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    run = Run(tmp_path, tmp_path, is_small=True)

    def clock():
        """It jumps past the hanging stage's limit once that has saved its result, however slow this machine is."""
        return 100 * len(run.results("hangs"))

    monkeypatch.setattr(process, "time", mock.Mock(monotonic=clock))
    stages = [
        Stage("first", "fake:passes", 200),
        Stage("aborts", "fake:aborts", 200, shares_device=True),
        Stage("hangs", "fake:hangs", 50, shares_device=True),
        Stage("last", "fake:passes", 200, xla_flags="--own"),
    ]
    assert not schedule.run_stages(run, stages, DEFAULT_SECONDS)

    statuses, found = read_report(tmp_path)
    assert statuses == {"first": "passed", "aborts": "failed", "hangs": "timed out", "last": "passed"}
    assert [fact["value"] for fact in found[tables.MACHINE]] == ["--users", "--users --own"]
    aborted, hung = found[tables.CHECKS]
    assert aborted == {"check": "before the abort", "error": "inf"}
    assert not psutil.pid_exists(hung["worker"]) or psutil.Process(hung["worker"]).status() == psutil.STATUS_ZOMBIE
    text = (tmp_path / "report.md").read_text()
    assert "a bad instruction" in text and "in hangs" in text
