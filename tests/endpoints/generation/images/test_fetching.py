"""Every download goes to this test's own server, which listens on two loopback addresses.

Names are resolved by a table. All other addresses are only classified, which needs no socket.
"""

import asyncio
import gzip
import socket
from collections import Counter

import pytest
from aiohttp import web

from endpoints.generation.images.fetching import ImageFetcher, may_connect
from endpoints.http.errors import ApiError
from loaders.settings.limits import LimitSettings

LISTED, UNLISTED = "127.0.0.1", "127.0.0.2"
CONTENT = b"x" * 600


class Site:
    def __init__(self):
        self.names = {
            "listed.test": [[LISTED]],
            "unlisted.test": [[UNLISTED]],
            "both.test": [[UNLISTED, LISTED]],
            "rebinding.test": [[LISTED], [UNLISTED]],
        }
        self.visits = Counter()

    def resolve(self, host, port, *_, **__):
        if host not in self.names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        answers = self.names[host]
        addresses = answers.pop(0) if len(answers) > 1 else answers[0]
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port)) for address in addresses]

    async def answer(self, request):
        self.visits[request.transport.get_extra_info("sockname")[0]] += 1
        match request.path:
            case "/image":
                return web.Response(body=CONTENT)
            case "/redirect":
                raise web.HTTPFound(request.query.get("to", "/redirect"))
            case "/gzip":
                return web.Response(body=gzip.compress(bytes(10**5)), headers={"Content-Encoding": "gzip"})
            case "/endless" | "/slow":
                await (response := web.StreamResponse()).prepare(request)
                while True:
                    await response.write(CONTENT if request.path == "/endless" else b"x")
                    await asyncio.sleep(0.02)
        raise web.HTTPNotFound

    def fetch(self, *urls, allowed=(LISTED,), **limits):
        async def serve_and_fetch():
            runner = web.ServerRunner(web.Server(self.answer, handler_cancellation=True))
            await runner.setup()
            try:
                await web.TCPSite(runner, LISTED, 0).start()
                port = runner.addresses[0][1]
                await web.TCPSite(runner, UNLISTED, port).start()
                params = {url.replace("PORT", str(port)): f"urls[{index}]" for index, url in enumerate(urls)}
                return await ImageFetcher(allowed, LimitSettings(**limits)).fetch(params)
            finally:
                await runner.cleanup()

        return list(asyncio.run(serve_and_fetch()).values())


@pytest.fixture
def site(monkeypatch):
    site = Site()
    monkeypatch.setattr(socket, "getaddrinfo", site.resolve)
    return site


@pytest.mark.parametrize(
    "url",
    [
        "http://listed.test:PORT/image",
        f"http://{LISTED}:PORT/redirect?to=/image",
        "http://both.test:PORT/image",
        "http://rebinding.test:PORT/image",
    ],
)
def test_only_the_address_that_passed_the_check_is_connected_to(site, url):
    assert (site.fetch(url), set(site.visits)) == ([CONTENT], {LISTED})


@pytest.mark.parametrize("host", ["unlisted.test", UNLISTED, f"[::ffff:{UNLISTED}]"])
@pytest.mark.parametrize("way", ["", "http://listed.test:PORT/redirect?to="])
def test_a_private_address_is_refused_after_a_redirect_too(site, way, host):
    with pytest.raises(ApiError, match=r"urls\[0\] .* network.allowed_image_networks") as raised:
        site.fetch(f"{way}http://{host}:PORT/image")
    assert set(site.visits) == ({LISTED} if way else set())
    assert UNLISTED not in str(raised.value)


def test_no_private_address_is_allowed_by_default(site):
    with pytest.raises(ApiError, match="private address"):
        site.fetch("http://both.test:PORT/image", allowed=())
    assert not site.visits


@pytest.mark.parametrize(
    ("paths", "limits", "cause"),
    [
        (["/missing"], {}, "status 404"),
        (["/redirect"], {}, "redirects more than 5 times"),
        (["/redirect?to=ftp://listed.test:PORT/image"], {}, "not a valid http or https URL"),
        (["/redirect?to=http://unknown.test:PORT/image"], {}, "host name is unknown"),
        (["/slow"], {"image_fetch_timeout_s": 0.2}, "limits.image_fetch_timeout_s is 0.2"),
        (["/image"], {"max_body_mib": 0.0005}, "limits.max_body_mib"),
        (["/endless"], {"max_body_mib": 0.001}, "limits.max_body_mib"),
        (["/image?1", "/image?2"], {"max_body_mib": 0.001}, "limits.max_body_mib"),
    ],
)
def test_a_download_that_fails_names_its_cause(site, paths, limits, cause):
    with pytest.raises(ApiError, match=cause) as raised:
        site.fetch(*(f"http://listed.test:PORT{path}" for path in paths), **limits)
    assert raised.value.status == 400


def test_a_compressed_body_is_not_inflated(site):
    assert len(site.fetch("http://listed.test:PORT/gzip")[0]) < 1000


@pytest.mark.parametrize(
    "host",
    [
        *("0.0.0.0", "10.1.2.3", "100.64.0.1", "169.254.1.1", "172.16.0.1", "192.168.1.1", "224.0.0.1"),
        *("::", "::1", "fd00::1", "fe80::1%eth0", "fec0::1", "ff0e::1", "::10.1.2.3", "::ffff:10.1.2.3"),
        *("64:ff9b::10.1.2.3", "2002:a01:203::"),
    ],
)
def test_these_addresses_are_private(host):
    assert not may_connect(host, ["10.2.0.0/16", "fd01::/16"])
    assert may_connect(host, ["0.0.0.0/0", "::/0"])


@pytest.mark.parametrize("host", ["11.1.2.3", "2a00::1", "::ffff:11.1.2.3", "64:ff9b::11.1.2.3"])
def test_these_addresses_are_public(host):
    assert may_connect(host, [])
