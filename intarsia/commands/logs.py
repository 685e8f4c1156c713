"""Writes the log of a command to standard error, in one format for Intarsia, its libraries and Python's warnings."""

import json
import logging
import os
import sys
import threading
from datetime import datetime
from typing import Any

logger = logging.getLogger(__name__)

_LIBRARIES_WITH_HANDLERS = ("huggingface_hub", "transformers")


def start_logging(log_format: str, replica: int | None) -> None:
    """Gives the root logger its handler, unless a program that calls us has one of its own."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(replica) if log_format == "json" else TextFormatter(replica))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("intarsia").setLevel(logging.INFO)


def capture_other_output() -> None:
    """Logs what would otherwise go straight to standard error. Call it before the libraries are imported, and after."""
    if not (sys.stderr and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda raised: _log_uncaught(raised.exc_type, raised.exc_value, raised.exc_traceback)
    for library in map(logging.getLogger, _LIBRARIES_WITH_HANDLERS):
        library.handlers.clear()
        library.propagate = True


def _log_uncaught(*exc_info: Any) -> None:
    if exc_info[0] is not SystemExit:  # With this, a thread ends on purpose.
        logger.critical("An error was not handled.", exc_info=exc_info)


class _Formatter(logging.Formatter):
    def __init__(self, replica: int | None) -> None:
        super().__init__()
        self._replica = replica

    def _fields_of(self, record: logging.LogRecord) -> dict[str, Any]:
        request_id = getattr(record, "correlation_id", None)
        fields = {
            "time": datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "replica": self._replica,
            "request_id": request_id,
            # Some messages name their request themselves, for a program with a format of its own, such as Ray Serve.
            "message": record.getMessage().removeprefix(f"Request {request_id}: ").rstrip(),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return {name: value for name, value in fields.items() if value is not None}


class JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self._fields_of(record))


class TextFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = self._fields_of(record)
        words = [fields["time"], fields["level"]]
        if "replica" in fields:
            words.append(f"[replica {fields['replica']}]")
        if "request_id" in fields:
            words.append(f"Request {fields['request_id']}:")
        lines = fields["message"].splitlines() + fields.get("exception", "").splitlines()
        # Further lines are indented, so that no text within an entry can pass for another entry.
        return " ".join([*words, "\n  ".join(lines)])
