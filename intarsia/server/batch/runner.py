"""Runs a file in OpenAI's batch format through the same code as the routes."""

import asyncio
import logging
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from intarsia.server.batch.fingerprint import fingerprint_of
from intarsia.server.batch.input_file import Line, is_custom_id
from intarsia.server.batch.results import Results
from intarsia.server.http.errors import ApiError
from intarsia.server.protocol import field_tables
from intarsia.server.routes.chat import ChatWriter
from intarsia.server.routes.completions import CompletionWriter
from intarsia.server.routes.pooling.embeddings import EmbeddingWriter
from intarsia.server.routes.pooling.routes import SCORING_ROUTES
from intarsia.server.routes.reply import Reply
from intarsia.server.routes.writers import Writer
from intarsia.server.settings import Settings
from intarsia.serving.entrypoints.output_stream import is_enough
from intarsia.serving.service import Service
from intarsia.serving.types.errors import EngineStoppedError, InputError
from intarsia.serving.types.sampling_params import warn_of_ignored

logger = logging.getLogger(__name__)

_WRITERS: dict[str, type[Writer[Any]]] = {
    "/v1/completions": CompletionWriter,
    "/v1/chat/completions": ChatWriter,
    "/v1/embeddings": EmbeddingWriter,
    **{route.paths[0]: route.writer_type for route in SCORING_ROUTES.values()},
}
_LINE_KEYS = ("custom_id", "method", "url", "body")


class _PreparedLine(NamedTuple):
    """A line without its JSON, so that this can be freed while the request runs."""

    number: int
    id: str
    custom_id: Any
    reply: Reply | Exception  # An exception says what is wrong with the line.
    fingerprint: dict[str, str] | None = None


class BatchRunner:
    def __init__(self, service: Service, settings: Settings, results: Results, digests: dict[str, str]) -> None:
        self._service = service
        self._settings = settings
        self._results = results
        self._digests = digests
        # A batch that was begun without custom_ids must be finished so, since adding them would run every line again.
        self._needs_custom_ids = all(is_custom_id(success.custom_id) for success in results.done.values())
        self.written = 0
        self.failures = 0
        self.first_error: str | None = None

    async def run(self, lines: Iterator[Line], bar: tqdm) -> None:
        """Runs the lines and writes their results.

        If the engine fails, it raises and leaves the lines that were under way for the next run.
        """
        running: set[asyncio.Task[None]] = set()
        try:
            while line := await asyncio.to_thread(next, lines, None):
                prepared = await asyncio.to_thread(self._prepare, line)
                if isinstance(prepared.reply, Reply):
                    prepared.reply.start()
                running.add(asyncio.create_task(self._finish(prepared, bar)))
                while running and self._should_wait(running):
                    done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    await asyncio.gather(*done)  # This raises what they raised.
            await asyncio.gather(*running)
        except Exception:
            # If it was the input that broke off, the lines under way can still be finished and kept.
            await asyncio.gather(*running, return_exceptions=True)
            raise

    def _should_wait(self, running: set[asyncio.Task[None]]) -> bool:
        """Returns True if the engine has enough work, or if a finished task is there to be collected."""
        requests, row_bytes = self._service.engine.load()
        if is_enough(self._service, max(len(running), requests), row_bytes):
            return True
        return any(task.done() for task in running)

    def _prepare(self, line: Line) -> _PreparedLine:
        try:
            reply, fingerprint = self._prepare_reply(line)
        except EngineStoppedError:
            raise
        except (ApiError, InputError) as error:
            return _PreparedLine(line.number, line.id, line.custom_id, error)
        except Exception as error:
            # As over HTTP, a fault of ours is logged, and becomes a 500 for this line alone.
            logger.exception("Line %d failed", line.number)
            return _PreparedLine(line.number, line.id, line.custom_id, error)
        return _PreparedLine(line.number, line.id, line.custom_id, reply, fingerprint)

    def _prepare_reply(self, line: Line) -> tuple[Reply, dict[str, str]]:
        """Returns the line's reply, which has not been started, and the fingerprint of its result."""
        if isinstance(line.entry, ApiError):
            raise line.entry
        if self._needs_custom_ids and not is_custom_id(line.custom_id):
            raise InputError("A line needs a text as its custom_id, since results come out of order.", "custom_id")
        writer_type = _writer_type_for(line.entry)
        _check_keys_beside_body(line.entry, writer_type)
        body = line.entry.get("body")
        if not isinstance(body, dict):
            raise InputError("A line needs a JSON object as its body.", "body")
        body |= {"stream": None, "stream_options": None}
        reply = Reply(body, writer_type, self._service, self._settings, line.id, _claim_nothing)
        # Seed by the line's id. Seeded in order of arrival, a resumed run would reuse the first run's seeds.
        reply.draw_seeds(random.Random(f"{self._service.options.seed} {line.id}"))
        return reply, fingerprint_of(body, writer_type.body_type.generates_tokens, self._digests)

    async def _finish(self, line: _PreparedLine, bar: tqdm) -> None:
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

    def _write_failure(self, line: _PreparedLine, failure: Exception) -> None:
        self.failures += 1
        api_error = ApiError.of(failure)
        body = api_error.body()
        error = body["error"] | {"message": f"Line {line.number}: {api_error}"}
        self.first_error = self.first_error or error["message"]
        self._write_result(line, api_error.status, body, error)

    def _write_result(
        self, line: _PreparedLine, status: int, body: dict[str, Any], error: dict[str, Any] | None
    ) -> None:
        response = {"status_code": status, "request_id": line.id, "body": body}
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        self._results.write(result | {"fingerprint": line.fingerprint})
        self.written += 1


def _writer_type_for(entry: dict[str, Any]) -> type[Writer[Any]]:
    method = str(entry.get("method") or "POST").upper()
    url = str(entry.get("url")).strip().rstrip("/")
    for path, writer_type in _WRITERS.items():
        if method == "POST" and url.endswith(path):
            return writer_type
    raise InputError(f"A line must POST to the url {' or '.join(_WRITERS)}.", "url")


def _check_keys_beside_body(entry: dict[str, Any], writer_type: type[Writer[Any]]) -> None:
    """Refuses a request field that has strayed from the body, and logs any other unknown key."""
    rules = writer_type.body_type.field_rules()
    for key, value in entry.items():
        if key in _LINE_KEYS or value is None:
            continue
        is_request_field = key in rules.accepted or key in rules.refused or key in field_tables.RENAMED
        if is_request_field and key not in field_tables.HARMLESS:
            raise InputError(f"{key} is beside the body; put it inside.", key)
        warn_of_ignored(key)


def _claim_nothing(requests: int, size: int) -> None:
    """Reserves nothing, since a batch is never refused for overload. The runner waits before it reads on."""
