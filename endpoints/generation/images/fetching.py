"""Downloads the images that a request names by URL, without letting a client reach the server's network.

An address is checked at the moment when a socket is made for it. So the check covers redirects and addresses
written in a URL, and a name cannot resolve to one address for the check and another for the connection.
"""

import asyncio
import socket
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network

import aiohttp

from endpoints.generation.images.decoding import invalid_image
from endpoints.http.errors import ApiError, over_limit
from loaders.settings.limits import LimitSettings
from loaders.version import VERSION

_MAX_REDIRECTS = 5
_MAX_CONNECTIONS = 8
_NAT64 = IPv6Network("64:ff9b::/96")
# Images are compressed already, and a compressed body could grow far past the limit on its size.
_HEADERS = {"User-Agent": f"gpuloom/{VERSION}", "Accept": "image/*", "Accept-Encoding": "identity"}


def may_connect(host: str, allowed_networks: Sequence[str]) -> bool:
    address = _unwrap(ip_address(host))
    is_special = address.is_multicast or address.is_reserved or getattr(address, "is_site_local", False)
    is_public = address.is_global and not is_special
    return is_public or any(address in ip_network(network) for network in allowed_networks)


def _unwrap(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """Some IPv6 addresses lead to an IPv4 address that they contain."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


class _RefusedAddressError(OSError):
    """As after any OSError, aiohttp goes on to the host's other addresses."""

    def __init__(self) -> None:
        super().__init__("the address is private")


class ImageFetcher:
    """Serves one request, whose downloads share a deadline and a limit on their size."""

    def __init__(self, allowed_networks: Sequence[str], limits: LimitSettings) -> None:
        self._allowed_networks = allowed_networks
        self._limits = limits
        self._received_bytes = 0

    async def fetch(self, params: Mapping[str, str]) -> dict[str, bytes]:
        """Takes each URL with the field that gave it, and returns each URL with its content."""
        deadline = asyncio.get_running_loop().time() + self._limits.image_fetch_timeout_s
        connector = aiohttp.TCPConnector(limit=_MAX_CONNECTIONS, socket_factory=self._make_socket)
        session = aiohttp.ClientSession(
            connector=connector,
            headers=_HEADERS,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )
        try:
            async with session, asyncio.TaskGroup() as group:
                tasks = {
                    url: group.create_task(self._fetch_one(session, url, param, deadline))
                    for url, param in params.items()
                }
        except* ApiError as errors:
            raise errors.exceptions[0] from None
        return {url: task.result() for url, task in tasks.items()}

    def _make_socket(self, address_info: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, (host, *_) = address_info
        if not may_connect(host, self._allowed_networks):
            raise _RefusedAddressError
        return socket.socket(family, kind, protocol)

    async def _fetch_one(
        self, session: aiohttp.ClientSession, url: str, param: str, deadline: float
    ) -> bytes:
        """Errors leave out aiohttp's own messages, which would tell a client what a name resolves to."""
        try:
            async with (
                asyncio.timeout_at(deadline),
                session.get(url, max_redirects=_MAX_REDIRECTS + 1, raise_for_status=True) as response,
            ):
                return await self._read(response, param)
        except TimeoutError:
            problem = f"{param} took too long to download"
            raise over_limit(problem, self._limits, "image_fetch_timeout_s", param=param) from None
        except (aiohttp.ClientError, ValueError) as error:
            raise invalid_image(param, f"could not be downloaded: {_describe(error)}") from None

    async def _read(self, response: aiohttp.ClientResponse, param: str) -> bytes:
        self._check_size(response.content_length or 0, param)
        chunks = []
        async for chunk in response.content.iter_any():
            self._check_size(len(chunk), param)
            self._received_bytes += len(chunk)
            chunks.append(chunk)
        return b"".join(chunks)

    def _check_size(self, more_bytes: int, param: str) -> None:
        if self._received_bytes + more_bytes > self._limits.max_body_mib * 2**20:
            problem = f"With {param}, the request's downloads are too large"
            raise over_limit(problem, self._limits, "max_body_mib", param=param)


def _describe(error: Exception) -> str:
    match error:
        case aiohttp.ClientSSLError():
            return "its host's certificate or TLS is not valid"
        case aiohttp.ClientConnectorDNSError():
            return "its host name is unknown"
        case aiohttp.ClientConnectorError(os_error=_RefusedAddressError()):
            return "it leads to a private address that network.allowed_image_networks does not list"
        case aiohttp.TooManyRedirects():
            return f"it redirects more than {_MAX_REDIRECTS} times"
        case aiohttp.ClientResponseError():
            return f"its host answered with status {error.status}"
        case aiohttp.NonHttpUrlClientError() | ValueError():
            return "it is not a valid http or https URL, or redirects to one that is not"
    return "the connection failed"
