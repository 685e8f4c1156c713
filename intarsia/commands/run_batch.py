"""Runs `intarsia run-batch`, which answers a file of requests and resumes where an earlier run stopped."""

import asyncio
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from intarsia.progress import progress_bar
from intarsia.server.batch.fingerprint import RunIdentity
from intarsia.server.batch.input_file import read_lines
from intarsia.server.batch.results import Results
from intarsia.server.batch.resume import Progress, check_same_model, find_progress
from intarsia.server.batch.runner import BatchRunner
from intarsia.server.settings import Settings
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.service import Service
from intarsia.serving.types.errors import EngineStoppedError
from intarsia.serving.worker.startup.bootstrap import run_worker_unless_first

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
    input_path.stat()  # This raises for a wrong name, before the output file is made or the model is loaded.
    if output_path.is_file() and output_path.samefile(input_path):
        raise ValueError("The output file is the input file.")

    with closing(Results(output_path)) as results, _comparable(input_path, results) as source:
        _run_remaining(source, results, engine_config, settings)


def _run_remaining(source: Path, results: Results, engine_config: EngineConfig, settings: Settings) -> None:
    progress = Progress(total=None, done=0, superseded_ids=set())
    if source.is_file():
        progress = find_progress(read_lines(source), results)
    identity = RunIdentity(engine_config, settings)
    check_same_model(results, identity)
    if progress.done == progress.total and not identity.needs_loading:
        results.remove_outdated(progress.superseded_ids)
        logger.info("Nothing to do: %s has a result for each of the %d lines.", results.path, progress.done)
        return

    # Nothing is removed until the model has loaded.
    service = Service(engine_config)
    identity.add_loaded(service)
    check_same_model(results, identity)
    runner = BatchRunner(service, settings, results, identity.digests)
    results.remove_outdated(progress.superseded_ids)
    remaining_lines = (line for line in read_lines(source) if line.id not in results.done)
    with progress_bar(total=progress.total, initial=progress.done, desc="Running batch", unit=" lines") as bar:
        try:
            asyncio.run(runner.run(remaining_lines, bar))
        except (EngineStoppedError, OSError) as error:
            raise OSError(f"{error} The same command resumes.") from None
    logger.info("Wrote %d results to %s; %d of them are errors.", runner.written, results.path, runner.failures)
    if runner.failures and runner.failures == runner.written and not progress.done:
        raise ValueError(f"Every line failed. {runner.first_error}")


@contextmanager
def _comparable(input_path: Path, results: Results) -> Iterator[Path]:
    """Yields the input, or a copy of it if it is a pipe that must first be compared with earlier results."""
    if input_path.is_file() or not results.done:
        yield input_path
        return
    with input_path.open("rb") as pipe, tempfile.NamedTemporaryFile(prefix="intarsia-") as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)
