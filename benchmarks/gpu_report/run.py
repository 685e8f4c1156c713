"""What every stage of one run shares: the options, the sizes, and the folder of results."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu_report.sizes import FULL, SMALL, Sizes

ROOT = Path(__file__).parents[2]

# A table's name under "table", and a value under each column's heading.
Result = dict[str, Any]


@dataclass(frozen=True)
class Run:
    out: Path
    model: Path
    is_small: bool

    @property
    def sizes(self) -> Sizes:
        return SMALL if self.is_small else FULL

    def log_path(self, stage: str) -> Path:
        return self.out / f"{stage}.log"

    def results_path(self, stage: str) -> Path:
        return self.out / f"{stage}.jsonl"

    def results(self, stage: str) -> list[Result]:
        # What follows the last newline is still being written, or was cut off by a kill.
        *lines, _ = self.results_path(stage).read_text().split("\n")
        return [json.loads(line) for line in lines]


@dataclass(frozen=True)
class Results:
    """Appends each of a stage's results to a file at once, so that a crash loses none."""

    path: Path

    def add(self, table: str, columns: dict[str, Any]) -> None:
        result = {"table": table}
        for heading, value in columns.items():
            is_in_json = not isinstance(value, float) or math.isfinite(value)
            result[heading] = value if is_in_json else str(value)
        with self.path.open("a") as file:
            file.write(json.dumps(result) + "\n")
