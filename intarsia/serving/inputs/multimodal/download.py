"""Fetches an http or https URL within a deadline, from addresses that have been checked.

It calls httpx's transport and not its client, which would log each URL and could send credentials or use a proxy.
"""

import io
import socket
import ssl
import threading
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any
from urllib.parse import SplitResult, quote, urljoin, urlsplit

import httpx

from intarsia import __version__
from intarsia.serving.inputs.multimodal.addresses import allowed_addresses
from intarsia.serving.inputs.multimodal.holding import Hold, check_file_size
from intarsia.serving.thread_pools.cancellable import stepping_aside
from intarsia.serving.types.errors import BusyError, InputError

SECONDS = 5.0  # A whole download, with its redirects, may take this long by default.
MOST_FETCHES = 64
_fetches = threading.BoundedSemaphore(MOST_FETCHES)
_BYTES_AT_ONCE = 2**18
_MAX_REDIRECTS = 5
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_UNQUOTED_CHARACTERS = "%/:=&?~+!$,;'@()*[]"
# A body is never decompressed, since httpx would inflate a whole piece before its size could be checked.
_HEADERS = {"User-Agent": f"intarsia/{__version__}", "Accept-Encoding": "identity"}


class Download:
    """Makes one fetch, on a thread that is cut off at the deadline.

    httpx has a timeout only for each step, which bounds neither the resolver nor a server that sends drop by drop.
    """

    def __init__(self, domains: tuple[str, ...], field: str, hold: Hold, seconds: float | None = None) -> None:
        self._seconds = seconds or SECONDS
        self._domains = domains
        self._field = field
        self._hold = hold
        self._lock = threading.Lock()  # It keeps the thread from holding memory or a socket once `run` has returned.
        self._result: Future[bytes] = Future()
        self._sockets: list[socket.socket] = []

    def run(self, url: str) -> bytes:
        if not _fetches.acquire(blocking=False):
            raise BusyError(f"{MOST_FETCHES} URLs are being fetched. Try again later, or send a data URL.")
        threading.Thread(target=self._work, args=(url,), daemon=True, name="intarsia-fetch").start()
        try:
            with stepping_aside():
                return self._result.result(self._seconds)
        except (TimeoutError, httpx.TimeoutException):
            raise InputError(f"{self._field} did not arrive within {self._seconds:g} seconds.", self._field) from None
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise self._unreadable(_cause_of(error)) from None
        finally:
            _fetches.release()
            self._abort()

    def _abort(self) -> None:
        """Ends the thread, even if it is blocked on a socket."""
        with self._lock:
            self._result.cancel()
        for connection in self._sockets:
            with suppress(OSError), connection:
                connection.shutdown(socket.SHUT_RDWR)

    def _work(self, url: str) -> None:
        try:
            self._result.set_result(self._fetch(url))
        except Exception as error:
            with suppress(Exception):  # This fails if nobody is waiting any more.
                self._result.set_exception(error)

    def _fetch(self, url: str) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            split_url = urlsplit(url)
            with _transport_for(split_url) as transport, closing(self._get(transport, split_url)) as response:
                if response.status_code in _REDIRECT_STATUSES:
                    url = urljoin(url, response.headers.get("Location", ""))
                    continue
                if response.status_code != 200:
                    raise self._unreadable(f"the status was {response.status_code}")
                return self._read_body(response)
        raise InputError(f"{self._field} redirects more than {_MAX_REDIRECTS} times.", self._field)

    def _get(self, transport: httpx.HTTPTransport, url: SplitResult) -> httpx.Response:
        """Checks the host's addresses, and sends the request to the first that accepts a connection."""
        if url.scheme not in _DEFAULT_PORTS or not url.hostname:
            raise InputError(f"{self._field} leads to something that is no http or https URL.", self._field)
        port = url.port or _DEFAULT_PORTS[url.scheme]
        *earlier, last = allowed_addresses(url.hostname, port, self._domains, self._field)
        for address in earlier:
            with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return transport.handle_request(self._request(url, address, port, connect_seconds=SECONDS / 2))
        return transport.handle_request(self._request(url, last, port, connect_seconds=SECONDS))

    def _request(self, url: SplitResult, address: str, port: int, connect_seconds: float) -> httpx.Request:
        """Makes a request to a checked address and not to the name, which could resolve differently the next time."""
        name = str(url.hostname).encode("idna").decode()
        host = httpx.URL(scheme=url.scheme, host=name, port=port).netloc.decode()
        target = url.path or "/"
        if url.query:
            target += f"?{url.query}"
        extensions = {
            "target": quote(target, _UNQUOTED_CHARACTERS).encode(),
            "sni_hostname": name,
            "timeout": httpx.Timeout(self._seconds, connect=connect_seconds).as_dict(),
            "trace": self._keep_socket,
        }
        destination = httpx.URL(scheme=url.scheme, host=address, port=port)
        return httpx.Request("GET", destination, headers={"Host": host, **_HEADERS}, extensions=extensions)

    def _keep_socket(self, event: str, details: dict[str, Any]) -> None:
        """Keeps a copy of each socket that httpx connects, for `_abort` to shut down."""
        if event != "connection.connect_tcp.complete":
            return
        stream = details["return_value"]
        with self._lock:
            if self._result.cancelled():
                stream.close()
                raise TimeoutError
            self._sockets.append(stream.get_extra_info("socket").dup())

    def _read_body(self, response: httpx.Response) -> bytes:
        declared_size = int(response.headers.get("Content-Length", 0))
        check_file_size(declared_size, self._field)
        body = io.BytesIO()
        try:
            for piece in response.iter_raw(_BYTES_AT_ONCE):
                check_file_size(body.tell() + len(piece), self._field)
                self._make_room(len(piece))
                body.write(piece)
        except httpx.RemoteProtocolError:
            missing = declared_size - response.num_bytes_downloaded
            if missing > 0:
                raise self._unreadable(f"it ended {missing} bytes too early") from None
            raise
        return body.getvalue()

    def _make_room(self, size: int) -> None:
        with self._lock:
            if self._result.cancelled():
                raise TimeoutError
            self._hold(size)

    def _unreadable(self, cause: str) -> InputError:
        return InputError(f"{self._field} could not be read: {cause}.", self._field)


def _transport_for(url: SplitResult) -> httpx.HTTPTransport:
    """Makes a transport for one request, so that a connection that was verified for one name serves no other."""
    if url.scheme == "https":
        return httpx.HTTPTransport(verify=ssl.create_default_context())
    # Loading the system's authorities is slow, and plain http needs none.
    return httpx.HTTPTransport(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


def _cause_of(error: Exception) -> str:
    """Returns the system's words for an error, or else its type, since httpx's message may quote the URL or reply."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror
        cause = cause.__context__
    return type(error).__name__
