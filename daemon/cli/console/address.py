"""Finds the server that a command talks to, and the API key to use."""

import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from daemon.cli.console.terminal import print_stderr
from loaders.errors import GpuloomError
from loaders.files.text import read_edited_file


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

    # This is slow to import, and a command with both a URL and a key does not need it.
    from daemon.config.partial import load_partial_config

    needed = [] if base_url else ["network.host", "network.port"]
    needed += [] if api_key else ["network.api_tokens_file"]
    try:
        loaded, config_error = load_partial_config(config_file, needed)
    except GpuloomError as error:
        raise GpuloomError(
            f"{error}\nTo reach a daemon without the config, give --url and --api-key."
        ) from None
    if config_error:
        print_stderr(f"warning: {config_error}")
    if api_key is None and loaded.keys_file.exists():
        api_key = _key_from(loaded.keys_file, admin)
    return ServerAddress(
        base_url or _local_url(loaded.config.network.host, loaded.config.network.port), api_key
    )


def _key_from(keys_file: Path, admin: bool) -> str | None:
    """Returns the first API key that has no limits, or else the admin key."""
    from endpoints.http.keys import KeyLimits, KeysFileError, read_keys

    try:
        keys = read_keys(keys_file)
    except KeysFileError as error:
        print_stderr(f"warning: {error}")
        return _admin_key_despite_errors(keys_file)
    limited = {key for key, name in keys.names.items() if keys.limits[name] != KeyLimits()}
    return next((key for key in keys.api_keys if not admin and key not in limited), keys.admin_key)


def _admin_key_despite_errors(keys_file: Path) -> str | None:
    """A daemon keeps its admin key after a bad save, and that key's own line is usually intact."""
    with suppress(OSError):
        if line := re.search(r"(?m)^admin_key:[ \t]*([!-~]+)", read_edited_file(keys_file).text):
            return line[1].strip("\"'")
    return None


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
