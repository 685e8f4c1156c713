"""Errors as vLLM words them on the wire."""

import json
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from intarsia.serving.errors import BusyError, EngineStoppedError, InputError

_TYPES = {
    400: "BadRequestError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, kind: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.kind = status, param, kind or _TYPES.get(status, "BadRequestError")

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case InputError():
                return cls(400, str(error), error.param)
            case BusyError():
                return cls(429, str(error))
            case EngineStoppedError():
                return cls(503, str(error))
            case HTTPException():
                return cls(error.status_code, error.detail)
        return cls(500, "The server failed on this request; its log has the details.")

    def body(self) -> dict[str, Any]:
        return {"error": {"message": str(self), "type": self.kind, "param": self.param, "code": self.status}}

    def response(self) -> Response:
        return Response(
            json.dumps(self.body()),
            self.status,
            {"Retry-After": "1"} if self.status == 429 else None,
            "application/json",
        )
