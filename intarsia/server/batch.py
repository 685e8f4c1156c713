"""Runs a file in OpenAI's batch format through the same code as the routes."""

import asyncio
import logging
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from intarsia.server.batch_files import Line, Results
from intarsia.server.chat import ChatWriter
from intarsia.server.completions import CompletionWriter
from intarsia.server.embeddings import EmbeddingWriter
from intarsia.server.errors import ApiError
from intarsia.server.json_parser import parse_json
from intarsia.server.reply import Reply
from intarsia.server.settings import Settings
from intarsia.server.writers import Writer
from intarsia.serving.api.output_stream import is_enough
from intarsia.serving.errors import EngineStoppedError, InputError
from intarsia.serving.service import Service

logger = logging.getLogger(__name__)

_WRITERS: dict[str, type[Writer[Any]]] = {
    "/v1/completions": CompletionWriter,
    "/v1/chat/completions": ChatWriter,
    "/v1/embeddings": EmbeddingWriter,
}


class _ParsedLine(NamedTuple):
    """It leaves out the line's bytes, so that they can be freed while the request runs."""

    number: int
    id: str
    custom_id: Any
    reply: Reply | Exception  # the exception says what is wrong with the line


class BatchRunner:
    def __init__(self, service: Service, settings: Settings, results: Results, seed: int | None) -> None:
        self._service = service
        self._settings = settings
        self._results = results
        self._seed = seed
        self.written = 0
        self.failures = 0

    async def run(self, lines: Iterator[Line], bar: tqdm) -> None:
        """Raises if the engine fails, and leaves the lines that were under way for the next run."""
        running: set[asyncio.Task[None]] = set()
        try:
            while line := await asyncio.to_thread(next, lines, None):
                parsed = await asyncio.to_thread(self._parse, line)
                if isinstance(parsed.reply, Reply):
                    parsed.reply.start()
                running.add(asyncio.create_task(self._finish(parsed, bar)))
                while running and self._should_wait(running):
                    done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    await asyncio.gather(*done)  # raises what they raised
            await asyncio.gather(*running)
        except Exception:
            # If it was the input that broke off, the lines under way can still be finished and kept.
            await asyncio.gather(*running, return_exceptions=True)
            raise

    def _should_wait(self, running: set[asyncio.Task[None]]) -> bool:
        """True if the engine has enough work, or if a finished task is there to be collected."""
        requests, row_bytes = self._service.thread.load()
        if is_enough(self._service, max(len(running), requests), row_bytes):
            return True
        return any(task.done() for task in running)

    def _parse(self, line: Line) -> _ParsedLine:
        custom_id = None
        try:
            entry = parse_json([line.content])
            if not isinstance(entry, dict):
                raise InputError("A line must be a JSON object with custom_id, url and body.")
            custom_id = entry.get("custom_id")
            reply = self._prepare_reply(entry, line.id)
        except EngineStoppedError:
            raise
        except (ApiError, InputError) as error:
            return _ParsedLine(line.number, line.id, custom_id, error)
        except Exception as error:
            # As over HTTP, a fault of ours is logged, and becomes a 500 for this line alone.
            logger.exception("Line %d failed", line.number)
            return _ParsedLine(line.number, line.id, custom_id, error)
        return _ParsedLine(line.number, line.id, custom_id, reply)

    def _prepare_reply(self, entry: dict[str, Any], line_id: str) -> Reply:
        writer_type = _writer_type_for(entry)
        body = entry.get("body")
        if isinstance(body, dict):
            body |= {"stream": None, "stream_options": None}
        reply = Reply(body, writer_type, self._service, self._settings, line_id, _claim_nothing)
        if self._seed is not None:
            # Seed by the line's id. Seeded in order of arrival, a resumed run would reuse the first run's seeds.
            reply.draw_seeds(random.Random(f"{self._seed} {line_id}"))
        return reply

    async def _finish(self, line: _ParsedLine, bar: tqdm) -> None:
        if isinstance(line.reply, Exception):
            self._write_failure(line, line.reply)
        else:
            try:
                body = await line.reply.full_response()
            except InputError as error:
                self._write_failure(line, error)
            else:
                self._write_result(line, 200, body, error=None)
        bar.update()

    def _write_failure(self, line: _ParsedLine, failure: Exception) -> None:
        self.failures += 1
        api_error = ApiError.of(failure)
        body = api_error.body()
        error = body["error"] | {"message": f"Line {line.number}: {api_error}"}
        self._write_result(line, api_error.status, body, error)

    def _write_result(self, line: _ParsedLine, status: int, body: dict[str, Any], error: dict[str, Any] | None) -> None:
        response = {"status_code": status, "request_id": line.id, "body": body}
        self._results.write({"id": line.id, "custom_id": line.custom_id, "response": response, "error": error})
        self.written += 1


def _writer_type_for(entry: dict[str, Any]) -> type[Writer[Any]]:
    method = str(entry.get("method") or "POST").upper()
    url = str(entry.get("url")).strip().rstrip("/")
    for path, writer_type in _WRITERS.items():
        if method == "POST" and url.endswith(path):
            return writer_type
    raise InputError(f"A line must POST to the url {' or '.join(_WRITERS)}.", "url")


def _claim_nothing(requests: int, size: int) -> None:
    """A batch is never refused for overload. The runner waits before it reads on."""
