"""`intarsia run-batch`."""

import asyncio
import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from intarsia.server.batch import BatchRunner
from intarsia.server.batch_files import Results, read_lines
from intarsia.server.settings import Settings
from intarsia.serving.config import EngineConfig
from intarsia.serving.device.startup import run_worker_unless_first
from intarsia.serving.errors import EngineStoppedError
from intarsia.serving.service import Service

logger = logging.getLogger(__name__)


def run(input_file: str | None = None, output_file: str | None = None, **arguments: Any) -> None:
    if not (input_file and output_file):
        raise ValueError("run-batch needs --input-file and --output-file.")
    if "://" in input_file + output_file:
        raise ValueError("run-batch takes local files, not URLs.")
    input_path = Path(input_file).expanduser()
    output_path = Path(output_file).expanduser()
    settings = Settings.take_from(arguments)
    engine_config = EngineConfig.from_arguments(**arguments)
    run_worker_unless_first(engine_config)
    input_path.stat()  # raises for a wrong name, before the output file is made or the model is loaded
    if output_path.is_file() and output_path.samefile(input_path):
        raise ValueError("The output file is the input file.")

    with closing(Results(output_path)) as results:
        total, done = _count_progress(input_path, output_path, results.done)
        if done == total:
            logger.info("Nothing to do: %s has a result for each of the %d lines.", output_path, done)
            return
        runner = BatchRunner(Service(engine_config), settings, results, engine_config.seed)
        remaining_lines = (line for line in read_lines(input_path) if line.id not in results.done)
        with tqdm(total=total, initial=done, desc="Running batch", unit=" lines") as bar:
            try:
                asyncio.run(runner.run(remaining_lines, bar))
            except (EngineStoppedError, OSError) as error:
                raise OSError(f"{error} The same command resumes.") from None
        logger.info("Wrote %d results to %s; %d of them are errors.", runner.written, output_path, runner.failures)


def _count_progress(input_path: Path, output_path: Path, done_ids: set[str]) -> tuple[int | None, int]:
    """Returns the number of input lines, or None for a pipe, and the number that already have a result."""
    if not input_path.is_file():
        return None, len(done_ids)
    total = 0
    done = 0
    for line in read_lines(input_path):
        total += 1
        if line.id in done_ids:
            done += 1
    if done_ids and done == 0:
        raise ValueError(f"{output_path} holds the results of another input; delete it or choose another file.")
    if stale := len(done_ids) - done:
        logger.warning("%s keeps %d results of lines that have since been changed or removed.", output_path, stale)
    return total, done
