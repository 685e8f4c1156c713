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
    source, target = Path(input_file).expanduser(), Path(output_file).expanduser()
    settings, options = Settings.take_from(arguments), EngineConfig.from_arguments(**arguments)
    run_worker_unless_first(options)
    source.stat()  # so that a wrong name shows before anything is made or loaded
    if target.is_file() and target.samefile(source):
        raise ValueError("The output file is the input file.")
    with closing(Results(target)) as results:
        total, done = _progress(source, target, results.done)
        if done == total:
            logger.info("Nothing to do: %s has a result for each of the %d lines.", target, done)
            return
        runner = BatchRunner(Service(options), settings, results, options.seed)
        with tqdm(total=total, initial=done, desc="Running batch", unit=" lines") as bar:
            try:
                asyncio.run(runner.run((line for line in read_lines(source) if line.id not in results.done), bar))
            except (EngineStoppedError, OSError) as error:
                raise OSError(f"{error} The same command resumes.") from None
        logger.info("Wrote %d results to %s; %d of them are errors.", runner.written, target, runner.failures)


def _progress(source: Path, target: Path, finished: set[str]) -> tuple[int | None, int]:
    """How many lines there are, unless the input is a pipe, and how many have a result."""
    if not source.is_file():
        return None, len(finished)
    is_done = [line.id in finished for line in read_lines(source)]
    if finished and not any(is_done):
        raise ValueError(f"{target} holds the results of another input; delete it or choose another file.")
    if stale := len(finished) - sum(is_done):
        logger.warning("%s keeps %d results of lines that have since been changed or removed.", target, stale)
    return len(is_done), sum(is_done)
