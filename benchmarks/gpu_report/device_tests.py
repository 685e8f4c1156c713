"""Runs the tests in tests/device, and saves each outcome as it comes."""

import os
import sys

import pytest

from benchmarks.gpu_report import tables
from benchmarks.gpu_report.run import Results, Run

# The tests mostly compile. A worker also keeps a kernel that aborts its process from ending the other tests.
_CORES_PER_WORKER = 4
_MAX_WORKERS = 4


def check_kernels(run: Run, results: Results) -> None:
    _run_pytest(run, results, "tests/device/test_kernels.py")


def check_models(run: Run, results: Results) -> None:
    _run_pytest(run, results, "tests/device/test_restart.py", "tests/device/test_models.py")


def _run_pytest(run: Run, results: Results, *paths: str) -> None:
    # Other plugins that happen to be installed take time to import, and could change what runs.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    arguments = [*paths, "--verbose", "--tb=short", "-p", "no:cacheprovider"]
    if run.is_small:
        arguments += ["-m", "not slow"]
    else:
        workers = min(max((os.cpu_count() or 1) // _CORES_PER_WORKER, 1), _MAX_WORKERS)
        arguments += ["-m", "slow or not slow", "-p", "xdist.plugin", f"--numprocesses={workers}", "--maxschedchunk=1"]
    sys.exit(pytest.main(arguments, plugins=[_Recorder(results)]))


class _Recorder:
    def __init__(self, results: Results) -> None:
        self._results = results

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when != "call":
            return
        check = report.nodeid.rpartition("::")[2].removeprefix("test_").replace("_", " ")
        columns = {"check": check, "outcome": report.outcome, **dict(report.user_properties)}
        if not report.passed:
            columns["why"] = _reason(report)
        if report.failed:
            # pytest prints failures only at its end, which a time limit may cut off.
            print(f"\n{report.longreprtext}\n{report.caplog}\n{report.capstderr}")
        self._results.add(tables.CHECKS, columns)


def _reason(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):  # a skip's file, line and reason
        return report.longrepr[2].removeprefix("Skipped: ")
    exception = getattr(report.longrepr, "reprcrash", None)  # a worker that died has none
    return exception.message if exception else report.longreprtext
