"""The bytes behind an image's URL. A client chooses the URL, so it reaches only what the operator allows."""

import http.client
import ipaddress
import socket
import ssl
import threading
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult, quote, urljoin, urlsplit
from urllib.request import url2pathname

from intarsia import __version__
from intarsia.serving.errors import BusyError, InputError
from intarsia.serving.intake.images import pictures
from intarsia.serving.intake.tensors import decode_base64

SECONDS = 5.0
MOST_FETCHES = 64
_fetches = threading.BoundedSemaphore(MOST_FETCHES)
_MOST_REDIRECTS = 5
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


@dataclass(frozen=True)
class UrlReader:
    # If there are any, only these hosts, at whatever address. "*" adds every public one.
    domains: tuple[str, ...] = ()
    local_folder: str | None = None

    def read(self, url: str, field: str) -> bytes:
        """Errors name a host at most: the rest of a URL may be a secret."""
        scheme = url[:16].strip().partition(":")[0].lower()
        if scheme == "data":
            pictures.check_bytes((len(url) - url.find(",") - 1 - url[-2:].count("=")) * 3 // 4, field)
            return decode_base64(url, field, "a picture")
        if scheme not in ("file", "http", "https"):
            raise InputError(f"{field} must be an http, https, data or file URL.", field)
        try:
            return self._read_file(urlsplit(url), field) if scheme == "file" else self._download(url.strip(), field)
        except (BusyError, InputError):
            raise
        except TimeoutError:
            raise InputError(f"{field} did not arrive within {SECONDS:g} seconds.", field) from None
        except (OSError, ValueError, RuntimeError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise InputError(f"{field} could not be read: {cause}.", field) from None

    def _read_file(self, url: SplitResult, field: str) -> bytes:
        if not self.local_folder:
            raise InputError(f"{field} is a file URL, which needs allowed_local_media_path.", field)
        path = Path(url2pathname(url.path)).resolve()
        if url.netloc not in ("", "localhost") or not path.is_relative_to(
            Path(self.local_folder).expanduser().resolve()
        ):
            raise InputError(f"{field} is outside allowed_local_media_path.", field)
        if not path.is_file():
            raise InputError(f"{field} names no file.", field)
        pictures.check_bytes(path.stat().st_size, field)
        return path.read_bytes()

    def _download(self, url: str, field: str) -> bytes:
        """On a thread, since a socket's timeout bounds neither the resolver nor a server that drips bytes."""
        result: Future[bytes] = Future()
        opened: list[socket.socket] = []

        def work() -> None:
            try:
                result.set_result(self._follow(url, field, opened, result))
            except Exception as error:
                with suppress(Exception):  # nobody is waiting any more
                    result.set_exception(error)

        if not _fetches.acquire(blocking=False):
            raise BusyError(f"{MOST_FETCHES} images are being fetched. Try again later, or send a data URL.")
        threading.Thread(target=work, daemon=True, name="intarsia-fetch").start()
        try:
            return result.result(SECONDS)
        finally:
            _fetches.release()
            result.cancel()
            for connection in opened:
                with suppress(OSError), connection:
                    connection.shutdown(socket.SHUT_RDWR)

    def _follow(self, url: str, field: str, opened: list[socket.socket], result: Future[bytes]) -> bytes:
        for _ in range(_MOST_REDIRECTS + 1):
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise InputError(f"{field} leads to something that is no http or https URL.", field)
            secure = parts.scheme == "https"
            kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
            with closing(kind(parts.hostname, parts.port or kind.default_port)) as client:
                client.sock = self._connect(client.host, client.port, field)
                opened.append(client.sock.dup())
                if result.cancelled():
                    raise TimeoutError
                if secure:
                    client.sock = ssl.create_default_context().wrap_socket(client.sock, server_hostname=client.host)
                target = quote((parts.path or "/") + "?" * bool(parts.query) + parts.query, "%/:=&?~+!$,;'@()*[]")
                client.request("GET", target, headers={"User-Agent": f"intarsia/{__version__}"})
                with client.getresponse() as response:
                    if response.status in (301, 302, 303, 307, 308):
                        url = urljoin(url, response.getheader("Location", ""))
                        continue
                    if response.status != 200:
                        raise InputError(f"{field} could not be read: the status was {response.status}.", field)
                    pictures.check_bytes(response.length or 0, field)
                    return response.read(pictures.MAX_BYTES + 1)
        raise InputError(f"{field} redirects more than {_MOST_REDIRECTS} times.", field)

    def _connect(self, host: str, port: int, field: str) -> socket.socket:
        """To an address that has been checked, and not to the name, which could resolve differently next time."""
        is_listed = host in {domain.lower() for domain in self.domains} - {"*"}
        if self.domains and not is_listed and "*" not in self.domains:
            raise InputError(f"{field} is on {host[:100]}, which allowed_media_domains does not list.", field)
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        if not is_listed and not all(map(is_public, addresses)):
            raise InputError(
                f"{field} is on {host[:100]}, a private address; allowed_media_domains can allow it.", field
            )
        for address in addresses[:-1]:
            with suppress(OSError):
                return socket.create_connection((address, port), SECONDS / 2)
        return socket.create_connection((addresses[-1], port), SECONDS)


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        # These forms carry an IPv4 address, and lead to it.
        inner = ipaddress.IPv4Address(int(address) % 2**32) if address in _NAT64 else None
        if inner := inner or address.ipv4_mapped or address.sixtofour:
            return is_public(str(inner))
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)
