"""Who is calling, what each caller may do, and what each has used."""

import asyncio
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, cast

from endpoints.http.keys import ADMIN_NAME, KeyLimits, Keys
from loaders.errors import GpuloomError


class RevokedKeyError(GpuloomError):
    def __init__(self) -> None:
        super().__init__("The key was revoked while this request was open.")


class KeyBusyError(GpuloomError):
    """A key already has as many open requests as it may."""


@dataclass(frozen=True)
class Caller:
    name: str  # It is safe to log.
    # A digest of the key. It separates callers in the scheduler, the prefix cache and stored responses.
    identity: str = field(repr=False)
    limits: KeyLimits = field(default_factory=KeyLimits)
    is_admin: bool = False

    def may_use(self, model_names: Iterable[str]) -> bool:
        """Takes all the names of one model."""
        return self.limits.models is None or any(name in self.limits.models for name in model_names)


ANONYMOUS = Caller("anonymous", "")  # With authentication off, all callers are the same.


@dataclass
class Usage:
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Callers:
    """The callers that the keys admit. Usage and limits go by name, so they outlast a change of key."""

    def __init__(self) -> None:
        self.usage: defaultdict[str, Usage] = defaultdict(Usage)
        self.concurrent_requests: Counter[str] = Counter()
        self.open_requests: set[RequestRecord] = set()
        self._by_identity: dict[str, Caller] = {}
        self._generated_names: dict[str, str] = {}

    def find(self, key: bytes) -> Caller | None:
        """Looking up a digest takes a time that tells nothing about any key."""
        return self._by_identity.get(_digest(key))

    def all(self) -> list[Caller]:
        """Returns one caller for each name."""
        return list({caller.name: caller for caller in self._by_identity.values()}.values())

    def set_keys(self, keys: Keys | None) -> None:
        """Open requests take up their key's new limits, or end if it is gone."""
        self._by_identity = {}
        if keys is None:
            return
        for key in keys.api_keys:
            if key != keys.admin_key:
                identity = _digest(key.encode())
                name = keys.names.get(key) or self._generated_name(identity, keys)
                self._by_identity[identity] = Caller(name, identity, keys.limits.get(name, KeyLimits()))
                self.usage.setdefault(name, Usage())
        identity = _digest(keys.admin_key.encode())
        self._by_identity[identity] = Caller(ADMIN_NAME, identity, is_admin=True)
        for record in self.open_requests:
            if caller := self._by_identity.get(record.caller.identity):
                record.caller = caller
            elif record.caller is not ANONYMOUS and not record.revoked.done():
                record.revoked.set_result(None)

    def _generated_name(self, identity: str, keys: Keys) -> str:
        """A key keeps its number while the daemon runs, so that editing the list moves nobody's usage."""
        name = self._generated_names.get(identity)
        if name is None or name in keys.limits:
            names = (f"key-{number}" for number in count(len(self._generated_names) + 1))
            name = next(name for name in names if name not in self.usage and name not in keys.limits)
            self._generated_names[identity] = name
        return name


def _digest(key: bytes) -> str:
    return hashlib.blake2b(key, digest_size=16).hexdigest()


class RequestRecord:
    """What is known about one HTTP request. It is charged to its caller, and written to the request log."""

    def __init__(self, callers: Callers) -> None:
        self.caller = ANONYMOUS
        self.route: str | None = None  # The route's path, with its placeholders.
        self.model: str | None = None
        self.status: int | None = None  # It is None until the reply begins.
        self.usage = Usage()
        # The exception itself is not kept: its traceback would tie the request's body into a reference cycle.
        self.error_code: str | None = None
        self.error_message = ""
        self.is_cancelled = False  # The client left before the reply was complete.
        self.revoked: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._callers = callers
        self._admitted_name: str | None = None
        callers.open_requests.add(self)

    def check_key(self) -> None:
        """Call this after a wait, during which the key may have been revoked."""
        if self.revoked.done():
            raise RevokedKeyError

    def admit(self) -> None:
        """Counts a request that will run a model against its key's limit, until `close`."""
        name, limit = self.caller.name, self.caller.limits.max_concurrent_requests
        if limit is not None and self._callers.concurrent_requests[name] >= limit:
            raise KeyBusyError(
                f"This key has too many open requests: its max_concurrent_requests is {limit}. "
                "Try again when one has ended."
            )
        self._callers.concurrent_requests[name] += 1
        self._admitted_name = name

    def charge(self, *, requests: int = 0, prompt_tokens: int = 0, completion_tokens: int = 0) -> None:
        for usage in (self.usage, self._callers.usage[self.caller.name]):
            usage.requests += requests
            usage.prompt_tokens += prompt_tokens
            usage.completion_tokens += completion_tokens

    def close(self) -> None:
        self._callers.open_requests.remove(self)
        if self._admitted_name is not None:
            self._callers.concurrent_requests[self._admitted_name] -= 1


RECORD_KEY = "gpuloom.record"


def request_record(scope: Mapping[str, Any]) -> RequestRecord:
    """Takes an ASGI scope or a request. `RequestLogMiddleware` puts the record there."""
    return cast(RequestRecord, scope[RECORD_KEY])
