"""Finds the server that a command talks to, and the API key to use."""

import ipaddress
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from loaders.errors import GpuloomError


@dataclass(frozen=True)
class ServerAddress:
    base_url: str  # The API's root, such as http://127.0.0.1:5000/v1.
    api_key: str | None = field(default=None, repr=False)


def find_server(
    config_file: Path | None, url: str | None, api_key: str | None, *, admin: bool = False
) -> ServerAddress:
    """Fills in missing arguments from the config. The config's key is never sent to another machine."""
    base_url = None if url is None else _base_url(url)
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key := api_key.strip()):
        raise GpuloomError("the API key is empty, or holds a space or a character that no header can carry")
    if base_url and (api_key or not _is_loopback(base_url)):
        if config_file is not None:
            raise GpuloomError("--config would not be used: it gives the address, and a local server's key")
        return ServerAddress(base_url, api_key)

    # These are slow to import, and a command with both a URL and a key does not need them.
    from daemon.config.load import load_config
    from endpoints.http.keys import read_keys

    try:
        loaded = load_config(config_file)
    except GpuloomError as error:
        raise GpuloomError(
            f"{error}\nTo reach a daemon without the config, give --url and --api-key."
        ) from None
    if api_key is None and loaded.keys_file.exists():
        keys = read_keys(loaded.keys_file)
        api_key = keys.admin_key if admin else next(iter(keys.api_keys), keys.admin_key)
    return ServerAddress(
        base_url or _local_url(loaded.config.network.host, loaded.config.network.port), api_key
    )


def _base_url(url: str) -> str:
    """Appends /v1 to a bare address. Any other path is taken as the API's root, as OpenAI's client does."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError as error:
        raise GpuloomError(f"--url is not a URL: {error}") from error
    if parts.username is not None or parts.query or parts.fragment:
        raise GpuloomError("--url takes no user, query or fragment; give a key with --api-key")
    if not usable:
        raise GpuloomError(f"--url {url!r} is not an HTTP address such as http://127.0.0.1:5000/v1")
    return parts._replace(path=parts.path.rstrip("/") or "/v1").geturl()


def _local_url(host: str, port: int) -> str:
    if port == 0:
        raise GpuloomError("network.port is 0, so the daemon's port is not known; give --url")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
