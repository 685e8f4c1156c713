"""Runs a file in OpenAI's batch format through the same code as the routes."""

import asyncio
import logging
import random
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

from intarsia.server.batch_files import Line, Results
from intarsia.server.body import parse_json
from intarsia.server.chat import ChatWriter
from intarsia.server.completions import CompletionWriter
from intarsia.server.embeddings import EmbeddingWriter
from intarsia.server.errors import ApiError
from intarsia.server.reply import Reply
from intarsia.server.settings import Settings
from intarsia.server.writers import Writer
from intarsia.serving.api.feeding import is_enough
from intarsia.serving.errors import EngineStoppedError, InputError
from intarsia.serving.service import Service

logger = logging.getLogger(__name__)

_WRITERS: dict[str, type[Writer[Any]]] = {
    "/v1/completions": CompletionWriter,
    "/v1/chat/completions": ChatWriter,
    "/v1/embeddings": EmbeddingWriter,
}


class BatchRunner:
    def __init__(self, service: Service, settings: Settings, results: Results, seed: int | None) -> None:
        self._service, self._settings, self._results = service, settings, results
        self._seed = seed
        self.written = 0
        self.failures = 0

    async def run(self, lines: Iterator[Line], bar: tqdm) -> None:
        """Raises if the engine fails, and leaves the lines that were under way for the next run."""
        running: set[asyncio.Task[None]] = set()
        try:
            while line := await asyncio.to_thread(next, lines, None):
                entry, reply = await asyncio.to_thread(self._read, line)
                if isinstance(reply, Reply):
                    reply.start()
                running.add(asyncio.create_task(self._finish(line.id, line.number, entry, reply, bar)))
                while running and (self._is_full(len(running)) or any(task.done() for task in running)):
                    done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    await asyncio.gather(*done)
            await asyncio.gather(*running)
        except Exception:  # if the input broke off, what is under way can still be kept
            await asyncio.gather(*running, return_exceptions=True)
            raise

    def _is_full(self, lines: int) -> bool:
        requests, row_bytes = self._service.thread.load()
        return is_enough(self._service, max(lines, requests), row_bytes)

    def _read(self, line: Line) -> tuple[Any, Reply | Exception]:
        """The line's custom_id, and its reply or what is wrong with it."""
        custom_id = None
        try:
            if not isinstance(entry := parse_json([line.content]), dict):
                raise InputError("A line must be a JSON object with custom_id, url and body.")
            custom_id, url, body = map(entry.get, ("custom_id", "url", "body"))
            writer = next(
                (writer for path, writer in _WRITERS.items() if str(url).strip().rstrip("/").endswith(path)), None
            )
            if writer is None or str(entry.get("method") or "POST").upper() != "POST":
                raise InputError(f"A line must POST to the url {' or '.join(_WRITERS)}.", "url")
            if isinstance(body, dict):
                body |= {"stream": None, "stream_options": None}
            reply = Reply(body, writer, self._service, self._settings, line.id, lambda *_: None)
            if self._seed is not None:
                # By order of arrival, a resumed run would draw the seeds of the first run again.
                reply.draw_seeds(random.Random(f"{self._seed} {line.id}"))
            return custom_id, reply
        except EngineStoppedError:
            raise
        except (ApiError, InputError) as error:
            return custom_id, error
        except Exception as error:  # as over HTTP, a fault of ours is logged and is that line's 500
            logger.exception("Line %d failed", line.number)
            return custom_id, error

    async def _finish(self, name: str, number: int, custom_id: Any, reply: Reply | Exception, bar: tqdm) -> None:
        body, failure = None, reply if isinstance(reply, Exception) else None
        try:
            body = await reply.whole() if isinstance(reply, Reply) else None
        except InputError as error:
            failure = error
        status, detail = 200, None
        if failure:
            self.failures += 1
            status, body = (refusal := ApiError.of(failure)).status, refusal.body()
            detail = body["error"] | {"message": f"Line {number}: {refusal}"}
        response = {"status_code": status, "request_id": name, "body": body}
        self._results.write({"id": name, "custom_id": custom_id, "response": response, "error": detail})
        self.written += 1
        bar.update()
