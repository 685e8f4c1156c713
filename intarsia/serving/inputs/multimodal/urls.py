"""Gets the bytes behind a media URL. A client chooses the URL, so it reaches only what the operator allows."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import SplitResult, urlsplit
from urllib.request import url2pathname

from intarsia.serving.inputs.multimodal.holding import Hold, check_file_size, unlimited
from intarsia.serving.inputs.tensors.conversion import decode_base64
from intarsia.serving.types.errors import BusyError, InputError


@dataclass(frozen=True)
class Url:
    url: str


@dataclass(frozen=True)
class UrlReader:
    """Reads data, file, http and https URLs. Errors name a host at most, since the rest of a URL may be a secret."""

    # Only these hosts are reached, at whatever address. "*" stands for every public host.
    domains: tuple[str, ...] = ("*",)
    local_folder: str | None = None

    def read(self, url: str, field: str, hold: Hold = unlimited) -> bytes:
        """Returns the whole file. `hold` is told of its bytes as they arrive."""
        with self.open(url, field, hold) as file:
            if isinstance(file, io.BytesIO):
                return file.getvalue()
            size = os.fstat(file.fileno()).st_size
            check_file_size(size, field)
            hold(size)
            return file.read()

    def open(self, url: str, field: str, hold: Hold, seconds: float | None = None) -> BinaryIO:
        """Opens a local file, which may have any size, and brings any other into memory within some seconds."""
        scheme = url[:16].strip().partition(":")[0].lower()
        if scheme == "data":
            return io.BytesIO(_read_data_url(url, field, hold))
        if scheme not in ("file", "http", "https"):
            raise InputError(f"{field} must be an http, https, data or file URL.", field)
        try:
            if scheme == "file":
                return self._open_file(urlsplit(url), field)
            return io.BytesIO(self._download(url.strip(), field, hold, seconds))
        except (BusyError, InputError):
            raise
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise InputError(f"{field} could not be read: {cause}.", field) from None

    def _download(self, url: str, field: str, hold: Hold, seconds: float | None) -> bytes:
        # This is imported here, so that an engine that fetches nothing runs without httpx.
        from intarsia.serving.inputs.multimodal.download import Download

        return Download(self.domains, field, hold, seconds).run(url)

    def _open_file(self, url: SplitResult, field: str) -> BinaryIO:
        if not self.local_folder:
            raise InputError(f"{field} is a file URL, which needs allowed_local_media_path.", field)
        path = Path(url2pathname(url.path)).resolve()
        folder = Path(self.local_folder).expanduser().resolve()
        if url.netloc not in ("", "localhost") or not path.is_relative_to(folder):
            raise InputError(f"{field} is outside allowed_local_media_path.", field)
        if not path.is_file():
            raise InputError(f"{field} names no file.", field)
        return path.open("rb")


def _read_data_url(url: str, field: str, hold: Hold) -> bytes:
    payload_start = url.find(",") + 1
    padding = url[-2:].count("=")
    characters = len(url) - payload_start - padding
    size = characters * 3 // 4
    check_file_size(size, field)
    hold(size)
    return decode_base64(url, field, "a file")
