"""Runs a stage in a child process, with a time limit. A crash or a hang there costs only that stage."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from benchmarks.gpu_report.run import ROOT, Run
from benchmarks.gpu_report.stages import Stage

WAITING = "not run"
RUNNING = "running"
PASSED = "passed"
FAILED = "failed"
TIMED_OUT = "timed out"
INTERRUPTED = "interrupted"

_GRACE_SECONDS = 3
_ON_CPU = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


class StageProcess:
    def __init__(self, run: Run, stage: Stage) -> None:
        self.stage = stage
        self.status = WAITING
        self.seconds = 0.0
        self._run = run
        # An earlier run may have used the folder.
        run.results_path(stage.name).write_text("")
        run.log_path(stage.name).write_text("")

    def start(self, limit_seconds: float) -> None:
        run = self._run
        stage = self.stage
        arguments = [stage.name, stage.function, run.out, run.model, "small" if run.is_small else "full"]
        with run.log_path(stage.name).open("w") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-u", "-m", "benchmarks.gpu_report.child", *arguments],
                cwd=ROOT,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self._started = time.monotonic()
        self._limit_seconds = limit_seconds
        self.status = RUNNING

    def poll(self) -> None:
        """Brings `status` up to date, and enforces the time limit."""
        self.seconds = time.monotonic() - self._started
        exit_code = self._child.poll()
        if exit_code is not None:
            self.status = PASSED if exit_code == 0 else FAILED
        elif self.seconds > self._limit_seconds:
            self.stop(TIMED_OUT)

    def stop(self, status: str) -> None:
        """Ends the child and all that it started, and waits for them, since the next stage needs their GPU memory."""
        child = psutil.Process(self._child.pid)
        descendants = child.children(recursive=True)
        self._child.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_GRACE_SECONDS)
        self._child.kill()
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        psutil.wait_procs([child, *descendants], _GRACE_SECONDS)
        self.status = status

    def _environment(self) -> dict[str, str]:
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        if self._run.is_small:
            environment |= _ON_CPU
        if self.stage.xla_flags:
            environment["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {self.stage.xla_flags}".strip()
        return environment
