"""`make gpu-report`: its stages on the CPU, their limits, and what becomes of a stage that fails."""

import json
import os
import subprocess
import sys
import zipfile
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from benchmarks.gpu_report import memory, process, reserve, schedule, tables
from benchmarks.gpu_report.agreement import compare_decode_with_prefill
from benchmarks.gpu_report.machine import attached_target
from benchmarks.gpu_report.plan import GIB, Machine, Plan, StagePlan
from benchmarks.gpu_report.run import Results, Run
from benchmarks.gpu_report.stages import DEFAULT_SECONDS, MACHINE, STAGES, Stage
from intarsia.serving.worker.jax_device import JaxDevice
from intarsia.serving.worker.sizing import plan_memory
from tests.support.bare_host import ROOT, bare_environment

COMMAND = [sys.executable, "-m", "benchmarks.gpu_report"]
DENSE_ENGINES = ["default", "transformers", "scanned", "unrolled", "scanned, WHILE"]
# Stages whose ends are known. Each first saves a result.
FAKE_STAGES = """
import os, shutil, subprocess, sys, time

def plans(run, results):
    shutil.copy(run.out / "made.json", run.plan_path)

def passes(run, results):
    results.add("Machine", {"fact": results.stage, "value": dict(os.environ)})
    results.add("Peaks", {"bytes": 3 * 2**30})

def start_worker(results, check):
    worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    results.add("Checks", {"check": check, "worker": worker.pid, "error": float("inf")})

def aborts(run, results):
    start_worker(results, "before the abort")
    for _ in range(2):  # After two more reports, the parent has looked for this process's children.
        written = (run.out / "report.json").stat().st_mtime_ns
        while (run.out / "report.json").stat().st_mtime_ns == written:
            time.sleep(0.01)
    print("a bad instruction")
    os._exit(134)

def hangs(run, results):
    start_worker(results, "before the hang")
    time.sleep(600)
"""
# Laid over every Python that the report starts. As libtpu does, it lets one process at a time open the device.
ONE_PROCESS_AT_A_TIME = """
import fcntl, os
from jax._src import xla_bridge

def open_alone(platform, usual=xla_bridge._init_backend):
    global holder
    holder = open(os.environ["OPENERS"], "a")
    fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    print(os.getpid(), file=holder, flush=True)
    return usual(platform)

xla_bridge._init_backend = open_alone
"""


def read_report(folder):
    report = json.loads((folder / "report.json").read_text())
    return {stage["stage"]: stage["status"] for stage in report["stages"]}, report["tables"]


def passed_checks(found):
    return {check["check"]: check for check in found[tables.CHECKS] if check["outcome"] == "passed"}


@pytest.fixture
def run_fakes(tmp_path, monkeypatch):
    """Runs stages of `FAKE_STAGES` on a made-up machine of 80 GiB. Each comes with its plan."""
    (tmp_path / "fake.py").write_text(FAKE_STAGES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(schedule, "_POLL_SECONDS", 0.02)

    def run_fakes(plans, platform="gpu", cores=16, seconds=DEFAULT_SECONDS):
        machine = Machine(platform, "a chip", 80 * GIB, 1, "", True, cores, 128 * GIB)
        plans = {Stage("machine", "fake:plans", 200): StagePlan(), **plans}
        Plan(machine, {stage.name: plan for stage, plan in plans.items()}).write(tmp_path / "made.json")
        return schedule.run_stages(Run(tmp_path), list(plans), seconds)

    return run_fakes


@pytest.mark.slow
@pytest.mark.long
def test_every_stage_runs_small_without_the_servers_packages(tmp_path):
    command = [*COMMAND, "--small", "--out", tmp_path, "--seconds", "3000"]
    ended = subprocess.run(command, env=bare_environment(tmp_path), cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    statuses, found = read_report(tmp_path)
    assert statuses == {stage.name: "passed" for stage in (MACHINE, *STAGES)}

    checks = passed_checks(found)
    topics = ["attention", "grouped matmul", "recurrence", "end of a stack", "restart", "agrees with prefill"]
    for topic in [*topics, "llama", "mixtral", "qwen3.5", "llava"]:
        assert topic in " ".join(checks)
    kernels = [check for check in checks.values() if "interpreted" in check.get("back end", "")]
    assert len(kernels) == 4 and all(check["error"] <= check["allowed"] for check in kernels)
    assert all(check["error"] > 0 for check in kernels if "int8" not in check["check"])  # Integers can match exactly.
    assert {one["engine"] for one in found[tables.RESERVE] if 0 < one["backbone"] < one["reserved"]} >= {
        "default",
        "only compiled",
        "experts",
    }

    decodes = [one for one in found[tables.DECODE] if one["engine"] != "experts"]
    assert [(one["engine"], one["streams"]) for one in decodes] == [(name, n) for name in DENSE_ENGINES for n in (1, 4)]
    theirs = {one["streams"]: one["ms a step"] for one in decodes if one["engine"] == "transformers"}
    for one in decodes:
        assert 8 < one["mean keys"] < 32
        assert one["tokens/s"] * one["ms a step"] == pytest.approx(1000 * one["streams"])
        assert one["x transformers"] == pytest.approx(theirs[one["streams"]] / one["ms a step"])
    compared = {one["engine"]: "x transformers" in one for one in found[tables.PREFILL]}
    assert compared == dict.fromkeys(DENSE_ENGINES, True) | {"experts": False}
    requests = {one["requests"] for one in found[tables.HOST]}
    assert requests == {"greedy", "top-k and top-p", "greedy, no adapter", "greedy, one adapter"}
    assert {one["block queries"] for one in found[tables.ATTENTION] if "microseconds" in one} == {None, 8}
    unavailable = [one["what"] for one in found.get(tables.UNAVAILABLE, [])]
    for table in (tables.EXPERTS, tables.RECURRENCE):
        assert {one["back end"] for one in found[table]} | set(unavailable) == {"pallas-mosaic", "pallas-triton"}

    text = (tmp_path / "report.md").read_text()
    assert text in ended.stdout and "rehearsal on the CPU" in text and "| scanned, WHILE | llama-3.1-8b | 4 |" in text
    assert "The KV cache holds" in text.partition("What the default start logged")[2]


@pytest.mark.slow
@pytest.mark.long
def test_the_tpus_mode_runs_small_with_one_process_at_a_time_on_the_device(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ONE_PROCESS_AT_A_TIME)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "OPENERS": str(tmp_path / "openers")}
    environment["PYTEST_ADDOPTS"] = "-k 'restart or two_devices or test_kernels'"  # Interpreted models are slow.
    stages = [
        "start",
        "models",
        "kernels",
        "reserve",
        "experts",
        "transformers",
        "kernel-speed",
        "speculation",
        "while",
    ]
    command = [*COMMAND, "--small", "tpu", "--out", tmp_path, "--seconds", "3000", "--stages", *stages]
    with subprocess.Popen(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, text=True) as parent:
        printed, _ = parent.communicate()
    assert parent.returncode == 0, printed
    statuses, found = read_report(tmp_path)
    assert statuses == dict.fromkeys(["machine", *stages], "passed") | {"transformers": "left out", "while": "left out"}

    # Each stage that ran opened it once, and so did the restart's two processes.
    openers = (tmp_path / "openers").read_text().split()
    assert len(set(openers)) == 8 + 2 and str(parent.pid) not in openers
    assert [(one["back end"], one["devices"]) for one in found[tables.START]] == [("pallas-tpu", 2)] * 2
    assert "whole experts" in (tmp_path / "experts.log").read_text()
    checks = passed_checks(found)
    assert {"a restart compiles nothing", "two devices match transformers[expert]"} < set(checks)
    assert [check.get("back end") for check in checks.values()].count("pallas-tpu, interpreted") == 3
    for table in (tables.ATTENTION, tables.EXPERTS, tables.RECURRENCE):
        assert all(one["back end"] == "pallas-tpu" and one["microseconds"] > 0 for one in found[table])


def test_without_an_accelerator_nothing_is_measured(tmp_path):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [*COMMAND, "--out", tmp_path, "--stages", "lora"]
    ended = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 1 and "JAX has no GPU here" in ended.stdout
    assert read_report(tmp_path)[0] == {"machine": "failed", "lora": "not run"}


@pytest.mark.parametrize("cores", [1, 16])
def test_a_stage_that_dies_or_hangs_keeps_its_results_and_the_rest_go_on(run_fakes, tmp_path, monkeypatch, cores):
    monkeypatch.setenv("XLA_FLAGS", "--users")

    def clock():
        """It jumps past the hanging stage's limit once that has saved its result, however slow this machine is."""
        return 100 * len(Run(tmp_path).results("hangs"))

    monkeypatch.setattr(process, "time", mock.Mock(wraps=process.time, monotonic=clock))
    stages = [
        Stage("first", "fake:passes", 200),
        Stage("aborts", "fake:aborts", 200, shares_device=True),
        Stage("hangs", "fake:hangs", 50, shares_device=True),
        Stage("last", "fake:passes", 200, xla_flags="--own"),
    ]
    assert not run_fakes(dict.fromkeys(stages, StagePlan()), cores=cores)

    statuses, found = read_report(tmp_path)
    assert list(statuses.values()) == ["passed", "passed", "failed", "timed out", "passed"]
    assert [fact["value"]["XLA_FLAGS"] for fact in found[tables.MACHINE]] == ["--users", "--users --own"]
    checks = found[tables.CHECKS]
    assert [(one["check"], one["error"]) for one in checks] == [("before the abort", "inf"), ("before the hang", "inf")]
    for worker in (check["worker"] for check in checks):
        assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE
    text = (tmp_path / "report.md").read_text()
    assert "a bad instruction" in text and "in hangs" in text and "`--stages hangs`" in text
    assert b"a bad instruction" in zipfile.ZipFile(tmp_path / "report.zip").read("gpu-report/aborts.log")


@pytest.mark.parametrize(
    ("platform", "limit_gib", "beside"), [("gpu", 39, "b"), ("gpu", 39.5, ""), ("tpu", 1, "")], ids=str
)
def test_stages_run_together_only_if_their_limits_and_contexts_fit(run_fakes, tmp_path, platform, limit_gib, beside):
    plan = StagePlan(limit_bytes=int(limit_gib * GIB))
    assert run_fakes({Stage(name, "fake:passes", 200, shares_device=True): plan for name in "ab"}, platform)
    assert read_report(tmp_path)[1][tables.MEMORY][1]["beside"] == beside


def test_each_process_gets_its_share_and_the_report_has_it_beside_the_peak(run_fakes, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.99")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    used = iter([[GIB, GIB]])  # at the start, of two GPUs
    monkeypatch.setattr(memory, "_used_bytes", lambda: next(used, [GIB, 18 * GIB]))
    monkeypatch.setattr(memory, "_SECONDS_BETWEEN_QUERIES", 0)
    assert run_fakes(
        {
            Stage("shared", "fake:passes", 200): StagePlan(4 * GIB, 5 * GIB, processes=3),
            Stage("engine", "fake:passes", 200, sets_own_limit=True, has_empty_cache=True): StagePlan(),
            Stage("absent", "fake:aborts", 200): StagePlan(left_out="It is too large."),
        }
    )
    statuses, found = read_report(tmp_path)
    shared, engine = (fact["value"] for fact in found[tables.MACHINE])

    def allocators(environment):
        return {name: value for name, value in environment.items() if name.startswith("XLA_") and "CLIENT" in name}

    assert allocators(shared) == {"XLA_CLIENT_MEM_FRACTION": "0.0625", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    assert allocators(engine) == {}
    assert engine["INTARSIA_CACHE_DIR"] != shared["INTARSIA_CACHE_DIR"] == os.environ["INTARSIA_CACHE_DIR"]
    assert not os.path.exists(engine["INTARSIA_CACHE_DIR"])
    assert found[tables.MEMORY][1] == {
        "stage": "shared",
        "processes": 3,
        "arrays, computed": 4,
        "arrays, measured": 3,
        "limit": 5,
        "device, computed": 18,
        "device, measured": 17,
        "beside": "",
    }
    assert statuses["absent"] == "left out" and "It is too large." in (tmp_path / "report.md").read_text()


def test_stages_for_which_no_time_is_left_are_named_for_another_run(run_fakes, tmp_path, monkeypatch):
    def clock():
        return (DEFAULT_SECONDS - 30) * bool(Run(tmp_path).results("first"))

    monkeypatch.setattr(schedule, "time", mock.Mock(wraps=schedule.time, monotonic=clock))
    limits = {"first": 200, "long": 200, "short": 100}
    assert not run_fakes({Stage(name, "fake:passes", seconds): StagePlan() for name, seconds in limits.items()})
    assert read_report(tmp_path)[0] == {"machine": "passed", "first": "passed", "long": "not run", "short": "passed"}
    assert "`--stages long`" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(("others", "seconds", "limit"), [(0, 600, 200), (3, DEFAULT_SECONDS, 100), (3, 1140, 200)])
def test_a_stage_gets_more_time_in_a_longer_run_or_among_fewer_stages(run_fakes, monkeypatch, others, seconds, limit):
    limits = {}

    def start(started, limit_seconds, usual=process.StageProcess.start):
        limits[started.stage.name] = limit_seconds
        usual(started, limit_seconds)

    monkeypatch.setattr(process.StageProcess, "start", start)
    absent = {Stage(f"other{n}", "fake:passes", 100): StagePlan(left_out="No room.") for n in range(others)}
    assert run_fakes({Stage("one", "fake:passes", 100): StagePlan(), **absent}, seconds=seconds)
    assert limits == {"machine": seconds, "one": limit}


@pytest.mark.parametrize(("platform", "limit_gib", "devices"), [("gpu", 40, 1), ("tpu", 80, 2)])
def test_a_devices_memory_is_read_from_its_allocator(monkeypatch, platform, limit_gib, devices):
    stats = {"bytes_limit": limit_gib * GIB, "peak_bytes_in_use": 5, "peak_bytes_reserved": 2}
    device = SimpleNamespace(platform=platform, device_kind="a chip", memory_stats=lambda: stats)
    monkeypatch.setattr("jax.local_devices", lambda: [device, device])
    monkeypatch.setattr(memory, "has_opened_device", lambda: True)
    target = attached_target()
    assert (target.memory_bytes, len(target.devices), memory.peak_array_bytes()) == (80 * GIB, devices, 7)


@pytest.mark.parametrize(("excess", "outcome"), [(0, "passed"), (1, "failed")])
def test_a_program_that_outgrows_the_reserve_fails(llm, tmp_path, monkeypatch, excess, outcome):
    model, limits = llm._service.model, llm._service.limits
    reserved = plan_memory(model, limits).temporaries
    monkeypatch.setattr(reserve, "working_bytes", lambda need: need)
    needs = {"allocate": 100 * GIB, "backbone_16": 1, "fork": reserved + excess}
    is_enough = reserve.note_reserve(Results(tmp_path / "stage.jsonl"), {}, model, limits, needs)
    [result] = Run(tmp_path).results("stage")
    assert (is_enough, result["outcome"], result["other"]) == (not excess, outcome, (reserved + excess) / GIB)


def test_decodes_that_miss_some_keys_disagree_with_the_prefill(llm, monkeypatch):
    error, allowed = compare_decode_with_prefill(llm, [8, 24], 12)
    assert error < allowed / 100

    def forward(device, step, usual=JaxDevice.forward):
        is_decode = step.sequences["tokens"] == 1
        step.sequences["kv_len"][is_decode] //= 2
        return usual(device, step)

    llm.reset_prefix_cache()
    monkeypatch.setattr(JaxDevice, "forward", forward)
    error, allowed = compare_decode_with_prefill(llm, [8, 24], 12)
    assert error > allowed
