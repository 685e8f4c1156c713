"""Takes the stages in order, within the time that the whole run has. This process never opens the GPU."""

import os
import time
from collections.abc import Sequence

from benchmarks.gpu_report.process import INTERRUPTED, PASSED, RUNNING, StageProcess
from benchmarks.gpu_report.report import write_report
from benchmarks.gpu_report.run import Run
from benchmarks.gpu_report.stages import DEFAULT_SECONDS, Stage

_POLL_SECONDS = 0.25
_CORES_TO_SHARE = 8


def run_stages(run: Run, stages: Sequence[Stage], total_seconds: float) -> bool:
    """Returns True if all passed. If the first does not pass, no other is run."""
    deadline = time.monotonic() + total_seconds
    processes = [StageProcess(run, stage) for stage in stages]
    try:
        for group in _groups(processes):
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                break
            for process in group:
                own_limit = process.stage.seconds * total_seconds / DEFAULT_SECONDS
                process.start(min(own_limit, seconds_left))
            _wait_for(group, run, processes)
            if processes[0].status != PASSED:
                break
    finally:
        for process in processes:
            if process.status == RUNNING:
                process.stop(INTERRUPTED)
        write_report(run, processes)
    return all(process.status == PASSED for process in processes)


def _groups(processes: Sequence[StageProcess]) -> list[list[StageProcess]]:
    """The stages of a group run at once. Those that time nothing mostly compile, so they need only cores."""
    has_cores = (os.cpu_count() or 1) >= _CORES_TO_SHARE
    groups: list[list[StageProcess]] = []
    for process in processes:
        if has_cores and groups and process.stage.shares_device and groups[-1][0].stage.shares_device:
            groups[-1].append(process)
        else:
            groups.append([process])
    return groups


def _wait_for(group: Sequence[StageProcess], run: Run, processes: Sequence[StageProcess]) -> None:
    while running := [process for process in group if process.status == RUNNING]:
        write_report(run, processes)
        time.sleep(_POLL_SECONDS)
        for process in running:
            process.poll()
            if process.status != RUNNING:
                print(f"{process.stage.name}: {process.status} after {process.seconds:.0f} s", flush=True)
