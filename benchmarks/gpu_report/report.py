"""Gathers what the stages have saved so far into report.json and report.md."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu_report import tables
from benchmarks.gpu_report.markdown import to_markdown
from benchmarks.gpu_report.process import FAILED, TIMED_OUT, StageProcess
from benchmarks.gpu_report.run import Result, Run

_LOG_TAIL_LINES = 25


def write_report(run: Run, processes: Sequence[StageProcess]) -> None:
    by_table: dict[str, list[Result]] = {table: [] for table in tables.NOTES}
    for process in processes:
        for result in run.results(process.stage.name):
            by_table[result.pop("table")].append(result)
    _compare_with_transformers(by_table[tables.DECODE], "streams")
    _compare_with_transformers(by_table[tables.PREFILL], "prompt tokens")

    report = {
        "summary": _summary(run),
        "stages": [_outcome(run, process) for process in processes],
        "tables": {table: results for table, results in by_table.items() if results},
    }
    _replace(run.out / "report.json", json.dumps(report, indent=1) + "\n")
    _replace(run.out / "report.md", to_markdown(report))


def _summary(run: Run) -> str:
    if run.is_small:
        return (
            "This is a rehearsal on the CPU, and its speeds say nothing about a GPU. The GPU's kernels were "
            f"interpreted, and the engines used the CPU's. The timed model is {run.model.name} cut down to a toy. "
            "All weights are random."
        )
    return (
        f"The timed model has the shape of {run.model.name}, in bfloat16, on one device. "
        "All weights are random, so this says nothing about a real model's answers."
    )


def _outcome(run: Run, process: StageProcess) -> dict[str, Any]:
    outcome = {"stage": process.stage.name, "status": process.status, "seconds": round(process.seconds)}
    if process.status in (FAILED, TIMED_OUT):
        lines = run.log_path(process.stage.name).read_text(errors="replace").splitlines()
        outcome["log"] = "\n".join(lines[-_LOG_TAIL_LINES:])
    return outcome


def _compare_with_transformers(results: list[Result], size_heading: str) -> None:
    theirs = {result[size_heading]: result["tokens/s"] for result in results if result["engine"] == "transformers"}
    for result in results:
        if result[size_heading] in theirs:
            result["x transformers"] = result["tokens/s"] / theirs[result[size_heading]]


def _replace(path: Path, text: str) -> None:
    """A kill must not leave half a report."""
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(path)
